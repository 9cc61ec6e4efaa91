"""Writing the kept pairs as shards. They hold text and not ids, since a run adds its instruction and cuts them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from lmcore.base import stopping
from lmcore.base.arrays import offsets_of
from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.dataset.manifest import PairFile, Vocabulary
from lmcore.dataset.pairs import SCHEMA, stored_item
from lmcore.dataset.vocabulary import tokenizer_of
from lmcore.documents.bad_records import BadRecords
from lmcore.preparation.build import Build
from lmcore.preparation.media_rows import table_of_unit
from lmcore.preparation.pair_tables import read_pairs_of
from lmcore.preparation.selecting import Kept
from lmcore.preparation.shards import Encoded, Shard, ShardJob, encode
from lmcore.retrieval.items import Item, Pair, media_of
from lmcore.sources.files import InputFile
from lmcore.sources.readers.records import Broken
from lmcore.sources.settings import Split
from lmcore.storage.parquet import shard_writer
from lmcore.storage.store import Store
from lmcore.tokenizer.encoder import DocumentEncoder, shared_encoder
from lmcore.tokenizer.settings import Engine
from lmcore.vision.media import StoredMedia

PAIR_VERSION = 1  # raise it when the same pairs would give another shard
ROW_GROUP_PAIRS = 256


def write_pairs(build: Build, kept: Kept, vocabulary: Vocabulary) -> list[Encoded]:
    engine, held_out = build.recipe.tokenizer.engine, kept.media.held_out
    jobs = []
    for selection in kept.selections:
        if selection.part.has_pairs:
            shown = {item.source_hash for item in selection.media if isinstance(item, StoredMedia)}
            jobs.append(
                PairJob(selection, vocabulary, engine, frozenset(shown & held_out), build.skip_bad_records)
            )
    shards = encode(build, jobs)
    if jobs and not build.dry_run and not any(shard.kept for *_, shard in shards):
        errors = (
            shard.set_aside.first_error for *_, shard in shards if shard.set_aside and shard.set_aside.count
        )
        raise InputError(f"No pair can be used. The first fault: {next(errors, 'all were dropped.')}")
    return shards


@dataclass(frozen=True)
class PairJob(ShardJob):
    name, folder = "tokenize", "pairs"

    engine: Engine
    held_out: frozenset[int]  # those of its pictures and clips that are in the validation split
    skip_bad_records: bool

    @cached_property
    def key(self) -> str:
        return digest(PAIR_VERSION, self.selection.key, self.vocabulary.fingerprint, sorted(self.held_out))

    def can_reuse(self, result: Shard) -> bool:
        return self.skip_bad_records or not result.set_aside_rows

    def run(self, store: Store) -> Shard:
        encoder = shared_encoder(tokenizer_of(store, self.vocabulary), self.engine)
        tables: dict[Split, list[pa.Table]] = {}
        set_aside: list[int] = []
        with ExitStack() as stack:
            bad = BadRecords(store, self.file("-bad.jsonl"), self.skip_bad_records, stack)
            for split, batch in self.selection.batches(store):
                stopping.check()
                pairs = list(self._with_media(split, batch, bad))
                is_usable = np.array([pair is not None for pair in pairs])
                set_aside += batch["row"].filter(~is_usable).to_pylist()
                if usable := [pair for pair in pairs if pair]:
                    tables.setdefault(split, []).append(self._table(usable, batch.filter(is_usable), encoder))
        return Shard(
            kept=self.selection.rows - len(set_aside),
            pairs=tuple(
                self._write(store, split, pa.concat_tables(some)) for split, some in sorted(tables.items())
            ),
            set_aside=bad.result(),
            set_aside_rows=tuple(set_aside),
        )

    def _with_media(
        self, split: Split, batch: pa.Table, bad: BadRecords
    ) -> Iterator[Pair[StoredMedia] | None]:
        """Yield each pair with its decoded pictures and clips, or None if one cannot be used."""
        sets = self.selection.media_of(batch) if self.selection.part.has_samples else [[]] * len(batch)
        for index, (pair, named) in enumerate(zip(read_pairs_of(batch), sets, strict=True)):
            media = [item for item in named if isinstance(item, StoredMedia)]
            if len(media) < len(named):
                path, line = batch["path"][index].as_py(), batch["line"][index].as_py()
                problem = next(item for item in named if isinstance(item, str))
                file = table_of_unit(self.selection.unit) or InputFile(path, path, 0, "")
                bad.add(self.selection.source, file, Broken(line, problem))
                yield None
                continue
            query, positive, *negatives = (item.with_media(media.__getitem__) for item in pair.items)
            if split == "train":  # a held-out picture is not trained on even as a negative
                negatives = [item for item in negatives if not self._is_held_out(item)]
            yield Pair(query, positive, tuple(negatives))

    def _is_held_out(self, item: Item[StoredMedia]) -> bool:
        return any(medium.source_hash in self.held_out for medium in item.media)

    def _table(
        self, pairs: Sequence[Pair[StoredMedia]], origins: pa.Table, encoder: DocumentEncoder
    ) -> pa.Table:
        items = [item for pair in pairs for item in pair.items]
        lengths = np.diff(encoder.encode(pa.array([item.text for item in items], pa.large_string())).offsets)
        pixels = np.array([sum(medium.shape.tokens for medium in item.media) for item in items])
        firsts = offsets_of([len(pair.items) for pair in pairs])[:-1]
        # The hash that decided its split: that of its pictures and clips, or else of its query.
        split_hashes = [
            min((medium.source_hash for medium in media_of(pair.items[:2])), default=of_query)
            for pair, of_query in zip(pairs, origins["split_hash"].to_pylist(), strict=True)
        ]
        columns = {
            "query": [stored_item(pair.query) for pair in pairs],
            "positive": [stored_item(pair.positive) for pair in pairs],
            "negatives": [list(map(stored_item, pair.negatives)) for pair in pairs],
            "tokens": np.add.reduceat(lengths + pixels, firsts),
            "longest_text": np.maximum.reduceat(lengths, firsts),
            "text_bytes": np.add.reduceat([len(item.text.encode()) for item in items], firsts),
            "source": pa.repeat(self.selection.source, len(pairs)),
            "path": origins["path"],
            "line": origins["line"],
            "split_hash": split_hashes,
        }
        return pa.table(columns, SCHEMA)

    def _write(self, store: Store, split: Split, table: pa.Table) -> PairFile:
        name = self.file(f"-{split}.parquet")
        with store.create(name, durable=True) as file, shard_writer(file, SCHEMA) as writer:
            writer.write_table(table, ROW_GROUP_PAIRS)
        return PairFile(
            **store.describe(name).model_dump(),
            source=self.selection.source,
            split=split,
            rows=len(table),
            rows_a_group=ROW_GROUP_PAIRS,
            tokens=int(table["tokens"].to_numpy().sum()),
            text_bytes=int(table["text_bytes"].to_numpy().sum()),
            lengths=np.bincount(np.log2(table["longest_text"].to_numpy()).astype(np.int64)).tolist(),
        )
