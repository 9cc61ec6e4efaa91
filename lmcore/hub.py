"""Fetching files from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from lmcore.errors import InputError
from lmcore.settings import HUB_NAME


def hub_folder(name: str, patterns: Sequence[str], kind: str) -> Path:
    """The local folder of a repository's files that match `patterns`."""
    if not HUB_NAME.fullmatch(name):
        raise InputError(f"There is no {kind} at {name}: no such folder.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the client's errors for the network and the hub share no base
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"There is no {kind} at {name!r}: no such folder, and the hub did not provide it ({cause})"
        ) from None
