"""Finding a text among the documents of a version."""

import json
from collections.abc import Iterable, Iterator
from itertools import compress, pairwise
from typing import NamedTuple

import markupsafe
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import re2

from lmcore.base.arrays import list_values
from lmcore.base.errors import DamagedError
from lmcore.dataset.catalog import Catalog, ListedPart, read_catalog
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import ChatFile, TokenFile
from lmcore.dataset.pairs import pair_in
from lmcore.dataset.shard_text import decoder_of
from lmcore.dataset.vocabulary import kept_vocabularies
from lmcore.dataset.windows import explaining_damage, open_shard, read_group
from lmcore.documents.parts import read_part
from lmcore.documents.splits import NEVER, split_batches, validation_starts
from lmcore.sources.settings import SPLITS
from lmcore.storage.store import Store
from lmcore.vision.settings import VISION

KEPT_SAMPLE = "kept"  # a vision sample, whose split the catalog does not have
REWRITTEN = "rewritten"  # a filter took the text out, so only the cache has it
ALIKE = ("'‘’", '"“”„', "-‐‑–—")  # Word changes one to another as people type


class Hit(NamedTuple):
    source: str
    path: str
    line: int  # the text's own in a plain file, and otherwise its record's
    fate: str  # a split, one of the two above, or the reason for which it was dropped


def pattern_for(text: str) -> str:
    """Return a pattern that finds a text in any letter case, however its lines are broken, and in JSON or HTML."""

    def spellings(character: str) -> str:
        alike = next((group for group in ALIKE if character in group), character)
        escaped = (spelling for one in alike for spelling in (json.dumps(one)[1:-1], markupsafe.escape(one)))
        return f"(?:{'|'.join(map(re2.escape, sorted({*alike, *map(str, escaped)})))})"

    return "(?i)" + r"(?:[\s\pZ]|\\[nrt])+".join("".join(map(spellings, word)) for word in text.split())


def rows_with(store: Store, file: str, pattern: str) -> dict[int, tuple[str, int]]:
    """Return the path and line of each row of a Parquet file of documents that holds a text."""
    with open_shard(store, file) as parquet:
        groups = (parquet.read_row_group(group, use_threads=False) for group in range(parquet.num_row_groups))
        return _matches(groups, pattern)


def _matches(tables: Iterable[pa.Table], pattern: str) -> dict[int, tuple[str, int]]:
    found, start = {}, 0
    for table in tables:
        starts = pc.find_substring_regex(table["text"], pattern).fill_null(-1).to_numpy()
        is_file = table["is_file"].to_numpy() if "is_file" in table.column_names else np.zeros(len(table))
        for column in {"kept_fields", "conversation", "pair"}.intersection(table.column_names):
            in_fields = pc.match_substring_regex(table[column], pattern).fill_null(False).to_numpy()
            starts = np.where(in_fields & (starts < 0), 0, starts)
        for row in np.flatnonzero(starts >= 0).tolist():
            before = table["text"][row].as_buffer()[: starts[row]].to_pybytes() if is_file[row] else b""
            found[start + row] = (
                table["path"][row].as_py(),
                table["line"][row].as_py() + before.count(b"\n"),
            )
        start += len(table)
    return found


class Search:
    """Looks for one text in version after version. The parts that they share are read once."""

    def __init__(self, store: Store, text: str) -> None:
        self.store, self.pattern = store, pattern_for(text)
        self.searched: dict[str, dict[int, tuple[str, int]]] = {}  # by the part's file

    def hits(self, dataset: Dataset) -> list[Hit]:
        try:
            catalog = read_catalog(self.store, dataset.id)
            return [hit for listed in catalog.parts for hit in self._in_part(catalog, listed)]
        except (DamagedError, FileNotFoundError):  # the cache is gone, and the shards are all there is
            return list(self._in_shards(dataset))

    def is_in_shard(self, file: str) -> bool:
        """Return whether a cached token shard holds the text, in any vocabulary that the output has had."""
        decoders = [decoder_of(self.store, vocabulary) for vocabulary in kept_vocabularies(self.store)]
        with open_shard(self.store, file) as parquet:
            for group in range(parquet.num_row_groups):
                ids = list_values(parquet.read_row_group(group, ["input_ids"])["input_ids"])
                fitting = (one for one in decoders if ids.values.max() < one.tokenizer.vocab_size)
                if any(self._holds(decoder.decode(ids).view(pa.large_string())).any() for decoder in fitting):
                    return True
        return False

    def _rows(self, file: str) -> dict[int, tuple[str, int]]:
        if file not in self.searched:
            self.searched[file] = rows_with(self.store, file, self.pattern)
        return self.searched[file]

    def _in_part(self, catalog: Catalog, listed: ListedPart) -> Iterator[Hit]:
        part = catalog.readable(listed)
        if not part.has_text and part.file.path not in self.searched:
            with explaining_damage(self.store, part.file.path):
                self.searched[part.file.path] = _matches(read_part(self.store, part), self.pattern)
        self.searched |= {file.path: {} for file in listed.text_files}
        loaded, filtered = self._rows(listed.loaded.path), self._rows(part.file.path)
        if not (places := filtered | loaded):  # before the filters, lines are still the file's
            return
        reasons = catalog.fates(self.store, listed)["reason"]
        starts = validation_starts(self.store, listed.part, listed.rule)
        for row, (path, line) in sorted(places.items()):
            if reasons[row] or row not in filtered:
                fates = [catalog.reasons[reasons[row]] or REWRITTEN]
            elif listed.has_samples:
                fates = [KEPT_SAMPLE]
            elif starts[row] in (0, NEVER):
                fates = ["train" if starts[row] else "validation"]
            else:  # a tail split may have cut it, even through the text
                pieces = split_batches(self.store, part, listed.rule, np.arange(len(starts)) == row)
                fates = [split for split, piece in pieces if self._holds(piece["text"]).any()] or list(SPLITS)
            yield from (Hit(listed.source, path, line, fate) for fate in fates)

    def _in_shards(self, dataset: Dataset) -> Iterator[Hit]:
        for pairs in dataset.manifest.pairs:
            for group in range(pairs.group_count):
                rows = read_group(dataset.store, pairs.path, group).to_pylist()
                texts = ["\n".join(item.text for item in pair_in(dataset.store, row).items) for row in rows]
                for row in compress(rows, self._holds(pa.array(texts, pa.large_string()))):
                    yield Hit(pairs.source, row["path"], row["line"], pairs.split)
        for file in (*dataset.manifest.tokens, *dataset.manifest.chats, *dataset.manifest.samples):
            source = file.source if isinstance(file, TokenFile | ChatFile) else VISION
            fields = list(dataset.manifest.kept_fields) if isinstance(file, TokenFile | ChatFile) else []
            with open_shard(dataset.store, file.path) as parquet:
                for group in range(parquet.num_row_groups):
                    table = parquet.read_row_group(group)
                    offsets, ids = list_values(table["input_ids"])
                    texts = [dataset.tokenizer.decode(ids[start:end]) for start, end in pairwise(offsets)]
                    columns = [
                        pa.array(texts, pa.large_string()),
                        *(table[name].cast(pa.string()) for name in fields),
                    ]
                    holds = np.any([self._holds(column.fill_null("")) for column in columns], axis=0)
                    for row in table.select(["path", "line"]).filter(holds).to_pylist():
                        yield Hit(source, row["path"], row["line"], file.split)

    def _holds(self, texts: pa.Array) -> np.ndarray:
        return pc.match_substring_regex(texts, self.pattern).to_numpy(zero_copy_only=False)
