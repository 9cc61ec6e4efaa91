"""A failure to read a file is never taken for a fault in it."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_files import COMPRESSORS, ROWS, columnar, jsonl

from lmcore.base.errors import FileChangedError
from lmcore.sources.files import InputFile
from lmcore.sources.listing import list_files
from lmcore.sources.readers import read_records
from lmcore.sources.readers.records import Broken, Request

from support import write_rows


class Failing(io.FileIO):
    """A file whose reads fail after some have worked, as a remote one's may."""

    def __init__(self, path, reads):
        super().__init__(path)
        self.reads = reads

    def read(self, size=-1):
        self.reads -= 1
        if self.reads < 0:
            raise OSError("the server is busy")
        return super().read(size)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", *(f"a.jsonl{suffix}" for suffix in COMPRESSORS)])
def test_an_io_error_is_never_taken_for_damage(tmp_path, monkeypatch, name):
    writers = {"a.parquet": pq.ParquetWriter, "a.arrow": pa.ipc.new_file}
    compress = COMPRESSORS.get(name.removeprefix("a.jsonl"))
    (tmp_path / name).write_bytes(compress(jsonl().encode()) if compress else columnar(writers[name]))
    (file,) = list_files([str(tmp_path)]).files
    for reads in range(100):
        monkeypatch.setattr(InputFile, "open", lambda file, reads=reads: Failing(file.location, reads))
        try:
            found = list(read_records(file, Request()))
        except OSError as error:
            assert str(error) == "the server is busy"
        else:
            break
    assert reads and found and not any(isinstance(item, Broken) for item in found)


def test_a_file_that_vanishes_has_changed(tmp_path):
    write_rows(tmp_path / "a.jsonl", ROWS)
    (file,) = list_files([str(tmp_path)]).files
    (tmp_path / "a.jsonl").unlink()
    with pytest.raises(FileChangedError):
        list(read_records(file, Request()))
