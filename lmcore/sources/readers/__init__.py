"""One streaming reader for each format, behind `read_files` and `read_records`. sources/registry.py lists them."""

from lmcore.sources.readers.fields import never_found, with_optional_fields
from lmcore.sources.readers.reading import fault, file_format, read_files, read_records

__all__ = ["fault", "file_format", "never_found", "read_files", "read_records", "with_optional_fields"]
