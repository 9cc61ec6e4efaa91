"""A dataset on the Hugging Face hub: the commit that is read, and the files of each split."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from lmcore.base.errors import InputError, UnavailableError, is_transient, quoted_names
from lmcore.base.hub import TIMEOUT_SECONDS
from lmcore.sources.held_out import held_out_names
from lmcore.sources.patterns import matches

URL = re.compile(
    r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?P<rest>/.*)?"
)

TEST = re.compile("(?<![a-z])(dev)?test(ing|set)?(?![a-z])", re.IGNORECASE)


class HubDataset(NamedTuple):
    name: str
    commit: str
    rest: str  # the path within it, with its first slash
    configs: list[dict[str, Any]]  # from its card

    @property
    def url(self) -> str:
        return f"hf://datasets/{self.name}@{self.commit}{self.rest}"


def resolve(path: str) -> HubDataset | None:
    """Return the dataset that a path names, at one commit, so that a push cannot change it while it is read."""
    if not (match := URL.fullmatch(path)):
        return None
    from huggingface_hub import HfApi

    revision = unquote(match["revision"]) if match["revision"] else None
    try:
        info = HfApi().dataset_info(match["name"], revision=revision, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # the client's errors for the network and the hub share no base
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise InputError(
                f"The hub has no {path}, or it is private or gated (status {status}). Check the name and the "
                "revision, or log in with `hf auth login`."
            ) from None
        kind = UnavailableError if status or is_transient(error) else InputError
        raise kind(f"Cannot reach {path}: {str(error).strip().partition(chr(10))[0]}") from None
    configs = (info.card_data.get("configs") if info.card_data else None) or []
    configs = [config for config in configs if isinstance(config, dict)]
    return HubDataset(match["name"], str(info.sha), (match["rest"] or "").rstrip("/"), configs)


def files_of_split(dataset: HubDataset, paths: Sequence[str], held_out: bool) -> set[str]:
    """Return those of a dataset's files that train, or with `held_out` those of its validation or else test split.

    The dataset's card says which they are, and where it is silent their names do.
    """
    splits = _splits_in_card(dataset, paths) or _splits_by_name(paths)
    others = held_out_names([*splits, "train"])
    if not held_out:
        return {path for split, files in splits.items() if split not in others for path in files}
    chosen = [split for split in others if not TEST.search(split)] or others
    return {path for split in chosen for path in splits[split]}


def _splits_by_name(paths: Sequence[str]) -> dict[str, list[str]]:
    held_out = held_out_names(paths)
    splits: dict[str, list[str]] = {}
    for path in paths:
        split = ("test" if TEST.search(path) else "validation") if path in held_out else "train"
        splits.setdefault(split, []).append(path)
    return splits


def _splits_in_card(dataset: HubDataset, paths: Sequence[str]) -> dict[str, list[str]]:
    configs = {str(config.get("config_name")): _splits_of(config, paths) for config in dataset.configs}
    defaults = [str(config.get("config_name")) for config in dataset.configs if config.get("default")]
    configs = {name: splits for name, splits in configs.items() if splits}
    if len(configs) < 2:
        return next(iter(configs.values()), {})
    for name in [*defaults, "default"]:
        if name in configs:
            return configs[name]
    # Subsets often hold the same text in other forms, so reading them all would double it.
    example = next(iter(next(iter(configs.values())).values()))[0].rpartition("/")[0]
    raise InputError(
        f"The dataset {dataset.name} has several subsets ({quoted_names(configs, 8)}) and no default. Add the folder "
        f"of one to the path, as in hf://datasets/{dataset.name}/{example}"
    )


def _splits_of(config: dict[str, Any], paths: Sequence[str]) -> dict[str, list[str]]:
    """Return the files of each split of a subset, leaving out the splits that have none among `paths`."""

    def matching(globs: Any) -> list[str]:
        folder = f"/{config['data_dir']}" if config.get("data_dir") else ""
        patterns = tuple(f"{folder}/{glob}" for glob in (globs if isinstance(globs, list) else [globs]))
        return [path for path in paths if matches(patterns, path)]

    given = config.get("data_files") or "**"
    if not (isinstance(given, list) and isinstance(given[0], dict)):
        return _splits_by_name(matching(given))
    splits = {str(entry.get("split")): matching(entry.get("path")) for entry in given}
    return {split: files for split, files in splits.items() if files}
