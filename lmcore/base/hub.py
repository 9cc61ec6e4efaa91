"""Fetching files from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from lmcore.base.errors import InputError, UnavailableError
from lmcore.base.settings import HUB_NAME

MODEL_FILES = ("*.json", "*.jinja", "merges.txt")
SAFETENSORS = "*.safetensors"
PICKLED_WEIGHTS = "pytorch_model*.bin"
TIMEOUT_SECONDS = 10


def hub_folder(name: str, patterns: Sequence[str], kind: str, revision: str | None = None) -> Path:
    """Download a repository's files that match `patterns`, and return their folder. `kind` is for messages."""
    if not HUB_NAME.fullmatch(name):
        raise InputError(f"There is no {kind} at {name}: no such folder.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the client's errors for the network and the hub share no base
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        status = getattr(getattr(error, "response", None), "status_code", None)
        if revision and status not in (401, 403, 404):  # it was there, so this is worth another try
            raise UnavailableError(f"Cannot fetch {name} from the hub now ({cause})") from None
        at_revision = f" (revision {revision})" if revision else ""
        raise InputError(
            f"There is no {kind} at {name!r}{at_revision}: no such folder, and the hub did not provide it ({cause})"
        ) from None


def hub_model(name: str, revision: str | None) -> Path:
    """Return the local folder of a model. Pickled weights are fetched only if it has no safetensors."""
    folder = hub_folder(name, [*MODEL_FILES, SAFETENSORS], "model", revision)
    if any(folder.glob("model.safetensors*")):  # the one file, or the index of several
        return folder
    return hub_folder(name, [PICKLED_WEIGHTS], "model", folder.name)


def current_revision(name: str) -> str:
    """Return the commit that a model's repository is at. With no hub in reach, return the cached one."""
    from huggingface_hub import HfApi

    try:
        if HUB_NAME.fullmatch(name):
            HfApi().model_info(name, timeout=TIMEOUT_SECONDS)
    except Exception:
        if cached := cached_revision(name):
            return cached
    return hub_folder(name, ["config.json"], "model").name


def cached_revision(name: str) -> str | None:
    """Return the last known commit whose weights are in this machine's cache, if there is one."""
    from huggingface_hub import constants, try_to_load_from_cache

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    weights = [file for kind in (SAFETENSORS, PICKLED_WEIGHTS) for file in snapshots.glob(f"*/{kind}")]
    revisions = [file.parent.name for file in sorted(weights, key=lambda file: file.lstat().st_mtime)]
    last_seen = try_to_load_from_cache(name, "config.json")
    if isinstance(last_seen, str) and Path(last_seen).parent.name in revisions:
        return Path(last_seen).parent.name
    return revisions[-1] if revisions else None
