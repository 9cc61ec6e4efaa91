"""The text that models are scored on: a version's validation documents and fixed sets, less what any trained on."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import offsets_of
from lmcore.base.errors import REBUILD_HINT, DamagedError
from lmcore.base.hashing import digest
from lmcore.base.retrying import retrying
from lmcore.dataset import hashes
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.hashes import NO_HASHES, all_hashes, hashes_of, is_among, read_columns, row_hashes
from lmcore.dataset.manifest import ShardFile, TokenFile
from lmcore.dataset.pairs import sample_of_pairs
from lmcore.dataset.samples import SampleReader
from lmcore.dataset.windows import open_shard
from lmcore.documents.items import Item, from_json_lines, whole_text
from lmcore.documents.parts import split_hash
from lmcore.documents.splits import CUT_HASH
from lmcore.evaluation.entries import ChatItem, Entry, Search, Sets, VisionItem, entry_for
from lmcore.evaluation.searches import searches_in
from lmcore.runs.exposure import tail_share, trained_outside, version_of
from lmcore.runs.run import Run
from lmcore.sources.settings import Split
from lmcore.vision.settings import VISION

BYTES_PER_TOKEN = 4  # turns train.eval_tokens into a size that is the same for every vocabulary
MIN_DOCUMENTS = 16  # a sample cuts long documents short, so that it has room for this many
MAX_SHARDS = 256  # of each source, to draw a sample from
NEW_SHARE = 0.25  # the sample of new documents, beside that of the shared ones

Wanted = Callable[[np.ndarray], np.ndarray]  # from `hashes_of` some rows, to which of them are wanted


class _Excerpt(NamedTuple):
    """The bytes of a document that are scored."""

    row: int
    start: int
    size: int


class HeldOut:
    """A version's text that none of some runs has trained on, as entries to score.

    Where there is too much, it takes the documents of lowest hash, which change little from one version to the next.
    """

    def __init__(self, dataset: Dataset, runs: Sequence[Run], eval_tokens: int) -> None:
        """`runs` are those whose models will be scored."""
        self.dataset, self.runs = dataset, runs
        self.seen = np.unique(np.concatenate([NO_HASHES, *(trained_outside(run, dataset) for run in runs)]))
        self.tail = tail_share(dataset.manifest.settings) or 0
        self.unseen_tail = min([self.tail, *filter(None, (run.record.unseen_tail for run in runs))])
        self.budget = eval_tokens * BYTES_PER_TOKEN / len(dataset.manifest.by_source())  # for each source
        self._all_searches: dict[tuple[Split, str], list[Entry]] = {}

    def validation(self) -> Sets:
        return self._sample("validation", self.budget, self._is_unseen)

    def shared_and_new(self) -> tuple[Sets, Sets]:
        """Return the validation documents that every run's version holds out too, and the rest."""
        ours = self._shards("validation")
        shared = np.unique(all_hashes(self.dataset.store, ours))
        unsampled = {file.checksum for file in self.dataset.manifest.shards("validation")}
        unsampled -= {file.checksum for file in ours}
        for run in {
            run.record.dataset: run for run in self.runs if run.record.dataset != self.dataset.id
        }.values():
            try:
                version = version_of(run)
                theirs = [
                    file for file in version.manifest.shards("validation") if file.checksum not in unsampled
                ]
                shared = np.intersect1d(shared, all_hashes(version.store, theirs))
            except DamagedError:  # nothing is known to be shared, and new documents are trusted less
                shared = NO_HASHES
        return (
            self._sample(
                "validation", self.budget, lambda rows: self._is_unseen(rows) & is_among(rows, shared)
            ),
            self._sample(
                "validation",
                self.budget * NEW_SHARE,
                lambda rows: self._is_unseen(rows) & ~is_among(rows, shared),
            ),
        )

    def training(self) -> Sets:
        """Return a sample of the training split, for a run that has nothing else to be checked on."""
        return self._sample("train", self.budget * NEW_SHARE, lambda rows: np.ones(len(rows), bool))

    def fixed(self) -> Sets:
        return {
            name: [entry_for(item) for item, is_seen in items if not is_seen]
            for name, items in self._items.items()
        }

    def count_left_out(self) -> int:
        """Count the validation documents, and the fixed sets' texts, that one of the models has trained on."""
        if not len(self.seen):
            return 0
        flags = [
            is_among(row_hashes(self.dataset.store, file), self.seen) for file in self._shards("validation")
        ]
        return sum(int(seen.sum()) for seen in flags) + sum(
            seen for items in self._items.values() for _, seen in items
        )

    @cached_property
    def _items(self) -> dict[str, list[tuple[Item, bool]]]:
        """Each fixed set's items, with whether a model from before the set was named has trained on each."""
        sets = {}
        for name, path in self.dataset.manifest.evaluate.items():
            try:
                items = list(from_json_lines(self.dataset.store.read(path)))
            except (FileNotFoundError, ValueError, KeyError):
                raise DamagedError(
                    f"{self.dataset.store.path(path)} is damaged or missing. {REBUILD_HINT}"
                ) from None
            texts = np.array([[split_hash(whole_text(item))] for item in items], np.uint64)
            sets[name] = list(zip(items, is_among(texts, self.seen).tolist(), strict=True))
        return sets

    def _is_unseen(self, rows: np.ndarray) -> np.ndarray:
        return ~is_among(rows, self.seen)

    def _shards(self, split: Split) -> list[ShardFile]:
        manifest = self.dataset.manifest
        texts = [file for source in manifest.sources for file in self._token_shards(split, source)]
        return [
            *texts,
            *manifest.chat_files(split),
            *manifest.pair_files(split),
            *manifest.sample_files(split),
        ]

    def _token_shards(self, split: Split, source: str) -> list[TokenFile]:
        files = self.dataset.manifest.token_files(split, source)
        return sorted(files, key=lambda file: file.checksum)[:MAX_SHARDS]

    def _sample(self, split: Split, budget: float, wanted: Wanted) -> Sets:
        sets = {
            source: self._documents(split, source, budget, wanted) for source in self.dataset.manifest.sources
        }
        for source in self.dataset.manifest.chat_sources:
            sets[source] = list(self._samples(split, source, budget, wanted))
        for source in self.dataset.manifest.sources if self.dataset.manifest.pairs else ():
            sets[source] = self._searches(split, source, wanted)
        if self.dataset.manifest.sample_files(split):
            sets[VISION] = list(self._samples(split, None, budget, wanted))
        return {name: entries for name, entries in sets.items() if entries}

    def _searches(self, split: Split, source: str, wanted: Wanted) -> list[Entry]:
        """Return the wanted searches. The corpus is the same whichever those are, so that their scores compare."""
        if (split, source) not in self._all_searches:  # so that they share one corpus, which is embedded once
            seen = self.seen if split == "validation" else NO_HASHES
            pairs = sample_of_pairs(self.dataset, source, self.budget / BYTES_PER_TOKEN, seen, split)
            self._all_searches[split, source] = searches_in(self.dataset, source, pairs)
        entries = self._all_searches[split, source]
        hashes = np.array(
            [entry.item.split_hash for entry in entries if isinstance(entry.item, Search)], np.uint64
        )
        return list(compress(entries, wanted(np.stack([hashes, hashes], 1))))

    def _documents(self, split: Split, source: str, budget: float, wanted: Wanted) -> list[Entry]:
        files = self._token_shards(split, source)[: MAX_SHARDS if split == "validation" else 4]
        if not files:
            return []
        rows = pa.concat_tables(
            read_columns(self.dataset.store, file, [*hashes.COLUMNS, "path", "text_bytes"]) for file in files
        )
        starts = self._trained_bytes(rows) if split == "validation" else np.zeros(len(rows), np.int64)
        sizes = rows["text_bytes"].to_numpy() - starts
        row_hash = hashes_of(rows)
        candidates = np.flatnonzero(wanted(row_hash) & (sizes > 0))
        # In order of hash, and each text once.
        candidates = candidates[np.unique(row_hash[candidates, 0], return_index=True)[1]]
        if sizes[candidates].sum() > budget:
            sizes = np.minimum(sizes, max(4, int(budget / min(MIN_DOCUMENTS, len(candidates)))))
            candidates = candidates[offsets_of(sizes[candidates])[:-1] < budget]
        first_rows = offsets_of([file.rows for file in files])
        entries = []
        for file, first in zip(files, first_rows.tolist(), strict=False):
            chosen = np.sort(candidates[(candidates >= first) & (candidates < first + file.rows)]).tolist()
            excerpts = [_Excerpt(row - first, int(starts[row]), int(sizes[row])) for row in chosen]
            entries += [entry_for(text) for text in self._read(file, excerpts) if text]
        return sorted(entries, key=lambda entry: entry.key)

    def _trained_bytes(self, rows: pa.Table) -> np.ndarray:
        """Return how much of each row's start a model trained on, while a tail split held out less than it does now."""
        starts = np.zeros(len(rows), np.int64)
        if self.unseen_tail < self.tail and "split_hash" in rows.column_names:
            files = rows["path"].combine_chunks().dictionary_encode().indices.to_numpy()
            tails = np.bincount(files, rows["text_bytes"].to_numpy())[files]
            is_cut = rows["split_hash"].to_numpy() == CUT_HASH  # whole documents are known by their hashes
            starts[is_cut] = np.ceil(tails[is_cut] * (1 - self.unseen_tail / self.tail))
        return starts

    def _read(self, file: TokenFile, excerpts: list[_Excerpt]) -> list[str]:
        """Decode some rows of a shard. They are in order."""
        tokenizer, texts = self.dataset.tokenizer, {}

        def read() -> None:
            with open_shard(self.dataset.store, file.path) as parquet:
                firsts = offsets_of(
                    [parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups)]
                )
                groups = np.searchsorted(firsts, [excerpt.row for excerpt in excerpts], "right") - 1
                for group in np.unique(groups).tolist():
                    column = parquet.read_row_group(group, ["input_ids"], use_threads=False)["input_ids"]
                    for index in np.flatnonzero(groups == group).tolist():
                        row, start, size = excerpts[index]
                        ids = column[row - int(firsts[group])].values.to_numpy()[
                            len(tokenizer.begin_ids) : -1
                        ]
                        # No token is shorter than a byte, so the rest need not be decoded.
                        text = tokenizer.decode(ids[: start + size + 4], skip_special_tokens=False)
                        texts[row] = text.encode()[start : start + size].decode(errors="ignore")

        if excerpts:
            retrying(read)
        return list(texts.values())

    def _samples(
        self, split: Split, chat_source: str | None, budget: float, wanted: Wanted
    ) -> Iterator[Entry]:
        """Yield the samples of a chat source, or else the vision samples."""
        dataset = self.dataset
        reader = SampleReader(dataset.store, dataset.manifest, split, seed=None, source=chat_source)
        if not reader.files:
            return
        rows = pa.concat_tables(
            read_columns(dataset.store, file, [*hashes.COLUMNS, "answer_tokens"]) for file in reader.files
        )
        row_hash = hashes_of(rows)
        candidates = np.flatnonzero(wanted(row_hash) & (rows["answer_tokens"].to_numpy() > 0))
        for number in candidates[np.argsort(row_hash[candidates, 0], kind="stable")].tolist():
            ids, is_answer = reader.sample(number, with_pixels=False).encoded
            answer = dataset.tokenizer.decode(ids[is_answer])
            key = digest(int(row_hash[number, 0]), ids.tolist())[:16]
            item = ChatItem(dataset, ids, is_answer) if chat_source else VisionItem(dataset, reader, number)
            yield Entry(key, item, max(1, len(answer.encode())))
            budget -= BYTES_PER_TOKEN * len(ids)
            if budget <= 0:
                return
