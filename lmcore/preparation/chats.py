"""Encoding the kept conversations of chat sources with the model's template."""

import functools
import json
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import webencodings

from lmcore.base import stopping
from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.chat.answers import DropsData, Rendered
from lmcore.chat.chatml import CHATML
from lmcore.chat.encoder import ChatEncoder, EncodedSamples, template_of
from lmcore.chat.messages import Chat
from lmcore.chat.values import RowError
from lmcore.cleaning.merging import EXAMPLE_CHARS
from lmcore.cleaning.reasons import TOO_LONG
from lmcore.cleaning.verdicts import EXAMPLES
from lmcore.dataset.manifest import ChatFile, Vocabulary
from lmcore.dataset.vocabulary import tokenizer_of
from lmcore.documents.bad_records import BadRecords
from lmcore.documents.kept_fields import FieldType, columns_of
from lmcore.preparation.build import Build
from lmcore.preparation.selecting import Kept
from lmcore.preparation.shards import Encoded, Shard, ShardJob, encode
from lmcore.recipe import Recipe
from lmcore.sources.files import InputFile
from lmcore.sources.readers import fault
from lmcore.sources.readers.records import Broken
from lmcore.sources.settings import Split
from lmcore.storage.parquet import shard_writer
from lmcore.storage.store import Store
from lmcore.tokenizer.settings import Engine

CHAT_VERSION = 1  # raise it when the same conversations would give another shard
ROW_GROUP_SAMPLES = 256
ORIGIN_COLUMNS = ["path", "line", "text_hash", "split_hash"]

_encoder_for = functools.lru_cache(maxsize=1)(ChatEncoder)
_loading_encoder = threading.Lock()


def chat_template(recipe: Recipe, store: Store, vocabulary: Vocabulary) -> str | None:
    """Return the template that the recipe's conversations are rendered with, or None if it has none."""
    settings = recipe.tokenizer
    if settings.chat_template:
        try:
            text = webencodings.decode(Path(settings.chat_template).read_bytes(), "utf-8", "strict")[0]
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"tokenizer.chat_template: cannot read {settings.chat_template}: {error}."
            ) from None
        return text.replace("\r\n", "\n")
    if not recipe.has_chats:
        return None
    if settings.type != "pretrained" or not vocabulary.files:  # a plan has not fetched it yet
        return CHATML
    if not (template := template_of(tokenizer_of(store, vocabulary))):
        raise InputError(
            f"{settings.path} has no chat template, which `kind: chat` needs. Choose a model that is tuned for chat, "
            "whose name often ends in Instruct, or name a template's file in tokenizer.chat_template."
        )
    return template


def encode_chats(build: Build, kept: Kept, vocabulary: Vocabulary) -> list[Encoded]:
    recipe = build.recipe
    if not recipe.has_chats:
        return []
    template, fields = chat_template(recipe, build.store, vocabulary) or "", kept.documents.kept_fields
    jobs = []
    for selection in kept.selections:
        if selection.part.has_chats:
            max_length = recipe.sources[selection.source].max_length
            settings = template, max_length, recipe.tokenizer.engine, fields, build.skip_bad_records
            jobs.append(ChatJob(selection, vocabulary, *settings))
    shards = encode(build, jobs)
    if not build.dry_run:
        for source in {job.selection.source for job in jobs}:
            _check_some_are_left(
                source, [encoded for encoded in shards if encoded.selection.source == source]
            )
    return shards


def _check_some_are_left(source: str, shards: Sequence[Encoded]) -> None:
    if any(shard.kept for *_, shard in shards) or not any(selection.rows for _, selection, _ in shards):
        return
    errors = [
        shard.set_aside.first_error for *_, shard in shards if shard.set_aside and shard.set_aside.count
    ]
    why = (
        f"The first fault: {errors[0]}"
        if errors
        else "Each is over its `max_length` before the first answer ends."
    )
    raise InputError(f"No conversation of the source {source!r} can be used. {why}")


@dataclass(frozen=True)
class ChatJob(ShardJob):
    name, folder = "render chats", "chat"

    template: str
    max_length: int
    engine: Engine
    fields: Mapping[str, FieldType]  # the kept ones, of all sources
    skip_bad_records: bool

    @functools.cached_property
    def key(self) -> str:
        # The vocabulary's own key covers names such as bos_token, which templates print.
        vocabulary = self.vocabulary.fingerprint, self.vocabulary.key
        return digest(
            CHAT_VERSION, self.selection.key, vocabulary, self.template, self.max_length, self.fields
        )

    def can_reuse(self, result: Shard) -> bool:
        return self.skip_bad_records or not result.set_aside_rows

    def run(self, store: Store) -> Shard:
        tokenizer = tokenizer_of(store, self.vocabulary)
        with _loading_encoder:
            encoder = _encoder_for(tokenizer, self.template, self.engine)
        max_length = min(self.max_length, int(tokenizer.config.get("model_max_length") or self.max_length))
        tables: dict[Split, list[pa.Table]] = {}
        with ExitStack() as stack:
            bad = BadRecords(store, self.file("-bad.jsonl"), self.skip_bad_records, stack)
            work = _Encoding(self, encoder, max_length, bad)
            for split, batch in self.selection.batches(store):
                if table := work.encode(batch):
                    tables.setdefault(split, []).append(table)
        examples = None
        if work.examples:
            store.write(self.file("-dropped.jsonl"), "".join(work.examples).encode())
            examples = store.describe(self.file("-dropped.jsonl"))
        return Shard(
            kept=self.selection.rows - len(work.set_aside) - len(work.too_long),
            chats=tuple(
                self._write(store, split, pa.concat_tables(some)) for split, some in sorted(tables.items())
            ),
            set_aside=bad.result(),
            set_aside_rows=tuple(work.set_aside),
            too_long_rows=tuple(work.too_long),
            examples=examples,
            cut=work.cut,
        )

    def _write(self, store: Store, split: Split, table: pa.Table) -> ChatFile:
        name = self.file(f"-{split}.parquet")
        with store.create(name, durable=True) as file, shard_writer(file, table.schema) as writer:
            writer.write_table(table, ROW_GROUP_SAMPLES)
        lengths = table["tokens"].to_numpy()
        return ChatFile(
            **store.describe(name).model_dump(),
            source=self.selection.source,
            split=split,
            rows=len(table),
            rows_a_group=ROW_GROUP_SAMPLES,
            answered=len(table),
            tokens=int(lengths.sum()),
            answer_tokens=pc.sum(table["answer_tokens"]).as_py(),
            answer_bytes=pc.sum(table["answer_bytes"]).as_py(),
            longest=int(lengths.max()),
            lengths=np.bincount(np.log2(lengths).astype(np.int64)).tolist(),
        )


@dataclass
class _Encoding:
    """Encodes one job's batches, and notes the conversations that did not come through whole."""

    job: ChatJob
    encoder: ChatEncoder
    max_length: int
    bad: BadRecords
    set_aside: list[int] = field(default_factory=list)  # rows of the part
    too_long: list[int] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)  # of those, as lines of dropped.jsonl
    cut: int = 0

    def encode(self, batch: pa.Table) -> pa.Table | None:
        """Return a row for each sample of a batch's conversations."""
        texts = batch["conversation"].to_pylist()
        samples = {
            index: some for index, text in enumerate(texts) if (some := self._render(batch, index, text))
        }
        encoded, owners = self._encode(samples)
        if len(too_long := np.unique(owners[np.diff(encoded.offsets) > self.max_length])):
            for index in too_long.tolist():
                samples[index] = self._render(batch, index, texts[index], shorten=True)
            encoded, owners = self._encode(samples)
        return self._table(encoded, batch.take(owners), samples) if len(owners) else None

    def _render(self, batch: pa.Table, index: int, text: str, shorten: bool = False) -> list[Rendered]:
        stopping.check()
        try:
            chat = Chat.from_json(text)
            return self._shortened(batch, index, chat) if shorten else self.encoder.render(chat, text)
        except (RowError, DropsData) as error:
            path, line = batch["path"][index].as_py(), batch["line"][index].as_py()
            first = self.job.selection.unit.files[0]
            file = InputFile(first.location.removesuffix(first.name) + path, path, 0, "")
            if isinstance(error, DropsData):
                way_out = "Choose a model or a tokenizer.chat_template that has a place for all of it"
                raise fault(file, line, f"the chat template leaves out the {error}. {way_out}") from None
            self.bad.add(self.job.selection.source, file, Broken(line, str(error)))
            self.set_aside.append(batch["row"][index].as_py())
            return []

    def _encode(self, samples: Mapping[int, list[Rendered]]) -> tuple[EncodedSamples, np.ndarray]:
        """Return the samples' ids, and the index of each one's conversation."""
        owners = np.array([index for index, some in samples.items() for _ in some], np.int64)
        return self.encoder.encode([sample for some in samples.values() for sample in some]), owners

    def _shortened(self, batch: pa.Table, index: int, chat: Chat) -> list[Rendered]:
        """Return the samples of a conversation up to its last answer that fits, and count it as cut or dropped."""
        ends = [number + 1 for number in chat.answers]

        def samples_to(end: int) -> list[Rendered]:
            return self.encoder.render(Chat(chat.messages[:end], chat.tools))

        def is_too_long(end: int) -> bool:
            return bool(np.diff(self.encoder.encode(samples_to(end)).offsets).max() > self.max_length)

        if fitting := bisect_left(ends, True, key=is_too_long):
            self.cut += 1
            return samples_to(ends[fitting - 1])
        (row,) = batch.select(["row", "path", "line", "text"]).slice(index, 1).to_pylist()
        self.too_long.append(row.pop("row"))
        if len(self.examples) < EXAMPLES:
            example = {
                "reason": TOO_LONG,
                "source": self.job.selection.source,
                **row,
                "text": row["text"][:EXAMPLE_CHARS],
            }
            self.examples.append(json.dumps(example, ensure_ascii=False) + "\n")
        return []

    def _table(
        self, encoded: EncodedSamples, origins: pa.Table, samples: Mapping[int, list[Rendered]]
    ) -> pa.Table:
        offsets = encoded.offsets.astype(np.int32)
        dtype = np.uint16 if self.job.vocabulary.size <= 1 << 16 else np.uint32
        answer_bytes = [
            sum(len(sample.text[start:end].encode()) for start, end in sample.answers)
            for some in samples.values()
            for sample in some
        ]
        columns = {
            "input_ids": pa.ListArray.from_arrays(offsets, encoded.ids.astype(dtype)),
            "is_answer": pa.ListArray.from_arrays(offsets, encoded.is_answer),
            "tokens": np.diff(offsets),
            "answer_tokens": np.add.reduceat(encoded.is_answer, offsets[:-1], dtype=np.int32),
            "answer_bytes": np.array(answer_bytes, np.int32),
            "source": pa.repeat(self.job.selection.source, len(origins)),
        }
        kept = zip(self.job.fields, columns_of(origins, self.job.fields), strict=True)
        return pa.table(columns | {name: origins[name] for name in ORIGIN_COLUMNS} | dict(kept))
