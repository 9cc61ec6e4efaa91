"""The recipe's `export`."""

from typing import Annotated

from pydantic import AfterValidator

from lmcore.base.errors import InputError
from lmcore.base.settings import RecipePath, Settings, one_of
from lmcore.base.urls import is_url

TEXT_FORMATS = ("jsonl", "parquet")  # the others hold ids
EXPORT_FORMATS = (*TEXT_FORMATS, "bin", "megatron", "tfrecord")
TEXT_ONLY = "An export holds text only, and this dataset has no text sources."


def local_only(path: str) -> str:
    if is_url(path):
        raise InputError(f"An export goes to a local folder, which {path} is not.")
    return path


class ExportSettings(Settings):
    format: Annotated[str, one_of("export format", EXPORT_FORMATS)]
    path: Annotated[RecipePath, AfterValidator(local_only)]
