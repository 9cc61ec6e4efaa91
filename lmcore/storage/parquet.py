"""How a version's Parquet files are written."""

from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq


def shard_writer(file: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
    """Return a writer of PLAIN values, which every Parquet reader knows, in zstd pages with checksums.

    polars' writer is a little faster, but writes no checksums, so a flipped bit would give wrong ids unnoticed.
    """
    return pq.ParquetWriter(
        file,
        schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
        data_page_version="1.0",  # fastparquet cannot read lists from version 2
        write_batch_size=1 << 14,
        data_page_size=4 << 20,
    )
