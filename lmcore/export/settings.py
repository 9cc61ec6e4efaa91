"""The recipe's `export`."""

from typing import Annotated

from lmcore.settings import RecipePath, Settings, one_of

EXPORT_FORMATS = ("bin", "megatron", "tfrecord")


class ExportSettings(Settings):
    format: Annotated[str, one_of("export format", EXPORT_FORMATS)]
    path: RecipePath
