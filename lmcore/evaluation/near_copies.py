"""Leaving out held-out texts that one run has trained on near copies of, because it did not drop them as others did."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from lmcore.base import stopping
from lmcore.base.arrays import Ragged, list_values
from lmcore.cleaning.english import per_document
from lmcore.cleaning.shingles import shingles, word_hashes
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.hashes import COLUMNS, all_hashes, hashes_of, is_among
from lmcore.dataset.manifest import ChatFile, TokenFile
from lmcore.dataset.windows import read_group
from lmcore.evaluation.entries import ChatItem, Entry, Sets, all_entries

WORDS, MAX_SHARE = 5, 0.5  # a text is left out if over this share of its runs of so many words was trained on


def without_near_copies(sets: Sets, versions: Sequence[Dataset]) -> Sets:
    """Otherwise a model would win by having memorized the copies that `dedup: near` removes."""
    cleaning = [version.manifest.settings["clean"] for version in versions]
    strict = [version for version, clean in zip(versions, cleaning, strict=True) if clean["dedup"] == "near"]
    texts = [entry for entry in all_entries(sets) if isinstance(entry.item, str | ChatItem)]
    if not (strict and texts) or all(clean == cleaning[0] for clean in cleaning):
        return sets
    strictest = min(strict, key=lambda version: version.manifest.settings["clean"]["similarity"])
    kept = np.unique(all_hashes(strictest.store, _text_shards(strictest)))
    offsets, runs = _runs_of_words([_scored_text(entry) for entry in texts])
    is_trained = np.zeros(len(runs), bool)
    for batch in _training_texts_outside(kept, versions):
        is_trained |= np.isin(runs, _runs_of_words(batch).values)
    shares = per_document(is_trained, offsets) / np.maximum(1, np.diff(offsets))
    copied = {entry.key for entry, share in zip(texts, shares, strict=True) if share > MAX_SHARE}
    return {name: [entry for entry in entries if entry.key not in copied] for name, entries in sets.items()}


def _text_shards(version: Dataset) -> list[TokenFile | ChatFile]:
    return [*version.manifest.token_files("train"), *version.manifest.chat_files("train")]


def _scored_text(entry: Entry) -> str:
    item = entry.item
    return (
        item.dataset.tokenizer.decode(item.ids[item.is_answer]) if isinstance(item, ChatItem) else str(item)
    )


def _runs_of_words(texts: list[str]) -> Ragged:
    return shingles(word_hashes(pa.array(texts, pa.large_string())), WORDS, whole_if_shorter=True)


def _training_texts_outside(kept: np.ndarray, versions: Sequence[Dataset]) -> Iterator[list[str]]:
    files = {file.checksum: (version, file) for version in versions for file in _text_shards(version)}
    for version, file in files.values():
        groups = len(file.row_groups) if isinstance(file, TokenFile) else file.group_count
        for group in range(groups):
            stopping.check()
            rows = read_group(version.store, file.path, group, ["input_ids", *COLUMNS[:2]])
            offsets, ids = list_values(rows["input_ids"])
            hashes = hashes_of(rows)
            if isinstance(file, ChatFile):  # near copies often share their first question
                hashes = hashes[:, :1]
            if len(extra := np.flatnonzero(~is_among(hashes, kept))):
                yield [version.tokenizer.decode(ids[offsets[row] : offsets[row + 1]]) for row in extra]
