"""Embedding the items in some files, to a Parquet file."""

import itertools
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.base.machine import available_cores
from lmcore.base.settings import parse
from lmcore.base.urls import is_url
from lmcore.cleaning.reasons import BAD_RECORD, EMPTY
from lmcore.commands.embed import vectors
from lmcore.commands.embed.decoding import decoded
from lmcore.commands.embed.reading import Input, Inputs, InputSettings
from lmcore.models.configs import build_config, has_vision
from lmcore.models.embedding import EmbeddingModel
from lmcore.models.loading import weights_folder
from lmcore.models.settings import ModelSettings
from lmcore.retrieval.items import Item, Medium
from lmcore.retrieval.prompts import Prompt
from lmcore.retrieval.rows import has_content
from lmcore.runs.finding import find_any_model
from lmcore.sources.files import UNRELIABLE, shown_location
from lmcore.sources.readers import fault
from lmcore.sources.readers.records import Broken, Dropped
from lmcore.storage import layout
from lmcore.storage.store import Stored, stamp_of
from lmcore.vision.geometry import MediaError
from lmcore.vision.processor_files import SETTINGS_FILE

EMBED_VERSION = 1  # raise it when the same model and files would give other vectors
# A part is sorted by length, embedded and saved as one. Its tokens are so many that it takes some seconds.
PARAMETER_TOKENS_PER_PART = {"cpu": 2e12, "cuda": 1e15}
PART_TOKENS = 8192, 1 << 18  # the least and the most
PIXELS_WEIGHT = 8  # a token of a picture counts as this many, for its memory
MODEL_FILES = (
    "*config*.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    SETTINGS_FILE,
    "*.safetensors",
    "*.bin",
)
READ_AT_ONCE, READ_AT_ONCE_BYTES = 256, 4 << 20

OnProgress = Callable[[int, int], None]  # is told how many records are done, of about how many


class Embedded(Stored):
    path: str
    model: str  # a run's id, or else the name that was given
    dimensions: int
    read: int
    embedded: int
    cut: int  # of those, to fit the model
    dropped: dict[str, int]
    bad_records: list[str]  # the first few
    unused_columns: list[str]
    passed_over_because: dict[str, str]
    resumed_from: int | None  # the records that an earlier command had done
    already_finished: bool


class Options(NamedTuple):
    query: bool = False
    instruction: str | None = None
    dimensions: int | None = None


def embed(
    model: str | os.PathLike[str],
    path: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    fields: str | Sequence[str] = (),
    query: bool = False,
    instruction: str | None = None,
    dimensions: int | None = None,
    device: str = "auto",
    **keys: Any,
) -> dict[str, Any]:
    """Write a vector for each item under `path`, and return what `lmcore embed --json` prints.

    `keys` say how the files are read, as a source's do, such as encoding="gb18030" or keep=["id"].
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            "lmcore.embed takes a path. For a list of items, use lmcore.Embedder(model).embed(items)."
        )
    settings = {"path": os.fspath(path), "text": fields, **keys}
    options = Options(query, instruction, dimensions)
    return embed_files(os.fspath(model), settings, os.fspath(to), options, device).model_dump(mode="json")


def embed_files(
    model: str,
    keys: Mapping[str, Any],
    to: str,
    options: Options,
    device: str = "auto",
    on_progress: OnProgress = lambda done, total: None,
) -> Embedded:
    settings = parse(InputSettings, keys, "The input's settings are wrong")
    if is_url(to) or not to.lower().endswith((".parquet", ".pq")):
        raise InputError(f"The vectors go to a local Parquet file, such as vectors.parquet, and not to {to}.")
    if "embedding" in settings.keep:
        raise InputError("keep names `embedding`, which is the vectors' own column.")
    to = os.path.abspath(os.path.expanduser(to))
    progress, folder = vectors.finished(to), find_any_model(model)
    sees = has_vision(build_config(ModelSettings(path=str(folder)), 0, None))
    inputs = Inputs(settings, [to, to + vectors.UNFINISHED], sees)
    name = folder.parent.name if folder.parent.parent.name == layout.RUNS else shown_location(model)
    key = _key(folder, inputs, options)
    already_finished, resumed_from = progress is not None and progress.key == key, 0
    if not progress or not already_finished:
        with vectors.writing(to, vectors.Progress(key=key, model=name)) as file:
            resumed_from = file.progress.read
            _Work(EmbeddingModel.load(folder, device), inputs, options, on_progress).write_to(file)
            progress = file.progress
            _check_not_empty(progress)
    return Embedded(
        **progress.model_dump(include={"model", "dimensions", "read", "cut", "dropped", "bad_records"}),
        path=to,
        embedded=progress.embedded,
        unused_columns=inputs.unused_columns,
        passed_over_because=inputs.passed_over,
        resumed_from=resumed_from or None,
        already_finished=already_finished,
    )


def _key(folder: Path, inputs: Inputs, options: Options) -> str:
    places = {folder, folder / "adapter", weights_folder(folder)}
    model = {
        str(path): stamp_of(path.stat())
        for place in places
        for kind in MODEL_FILES
        for path in place.glob(kind)
    }
    files = [(file.choices, file.size, file.stamp) for file in (*inputs.files, *inputs.captions.values())]
    # A server may not say when a file has changed.
    if any(stamp.endswith(UNRELIABLE) for *_, stamp in files):
        return uuid.uuid4().hex
    return digest(
        EMBED_VERSION, model, files, list(inputs.named), inputs.settings.model_dump(exclude={"path"}), options
    )


def _check_not_empty(progress: vectors.Progress) -> None:
    if not progress.embedded:
        why = (
            f"The first fault: {progress.bad_records[0]}"
            if progress.bad_records
            else "Every record is empty."
        )
        raise InputError(f"There is nothing to embed in the files. {why}")


@dataclass
class _Work:
    model: EmbeddingModel
    inputs: Inputs
    options: Options
    on_progress: OnProgress
    done: int = 0

    def write_to(self, file: vectors.VectorFile) -> None:
        self.model.check_dimensions(self.options.dimensions)
        self._advance(file.progress.read)
        for part in self._parts(itertools.islice(self.inputs, file.progress.read, None)):
            usable = [(one, prompt) for one, prompt in part if isinstance(prompt, Prompt)]
            dropped = [_why_dropped(one, why) for one, why in part if not isinstance(why, Prompt)]
            prompts = [prompt for _, prompt in usable]
            embedded = self.model.vectors(prompts, self.options.dimensions, self._advance)
            file.add([one for one, _ in usable], embedded, sum(prompt.is_cut for prompt in prompts), dropped)
            self._advance(len(dropped))

    def _advance(self, count: int) -> None:
        self.done += count
        self.on_progress(self.done, max(self.done, self.inputs.count))

    def _parts(self, inputs: Iterator[Input]) -> Iterator[list[tuple[Input, Prompt | Broken | Dropped]]]:
        network = self.model.states.model
        least, most = PART_TOKENS
        budget = min(
            max(PARAMETER_TOKENS_PER_PART.get(network.device.type, 2e13) / network.num_parameters(), least),
            most,
        )
        part, tokens = [], 0
        for one, prompt in self._prompts(inputs):
            # Without its text, which may be far longer than its ids.
            part.append((one._replace(item=Item("")), prompt))
            tokens += 1
            if isinstance(prompt, Prompt):
                tokens += len(prompt.ids) + (PIXELS_WEIGHT - 1) * sum(
                    medium.shape.tokens for medium in prompt.media
                )
            if tokens >= budget:
                yield part
                part, tokens = [], 0
        if part:
            yield part

    def _prompts(self, inputs: Iterator[Input]) -> Iterator[tuple[Input, Prompt | Broken | Dropped]]:
        instruction = self.model.instruction_for(self.options.query, self.options.instruction)
        with ThreadPoolExecutor(available_cores()) as pool:
            for some in _in_groups(inputs):
                has_media = any(isinstance(one.item, Item) and one.item.media for one in some)
                items = list((pool.map if has_media else map)(self._decoded, some))
                prompts = iter(
                    self.model.prompter.encode(
                        [item for item in items if isinstance(item, Item)], instruction
                    )
                )
                for one, item in zip(some, items, strict=True):
                    yield one, next(prompts) if isinstance(item, Item) else item

    def _decoded(self, one: Input) -> Item[Medium] | Broken | Dropped:
        if not isinstance(one.item, Item):
            return one.item
        if not (one.item.media and (settings := self.model.media_settings)):
            return Item(one.item.text) if has_content(one.item) else Dropped(one.line, EMPTY)
        try:
            return decoded(one.item, settings)
        except MediaError as error:
            return self.inputs.refuse(
                one.file, Broken(one.line, str(error).removeprefix(f"{one.file.name}: "))
            )


def _in_groups(inputs: Iterator[Input]) -> Iterator[list[Input]]:
    """Yield as many records as are worth tokenizing together, or as many pictures as keep the cores busy."""
    group: list[Input] = []
    size, media, most_media = 0, 0, 2 * available_cores()
    for one in inputs:
        group.append(one)
        if isinstance(one.item, Item):
            size, media = size + len(one.item.text), media + len(one.item.media)
        if len(group) == READ_AT_ONCE or size >= READ_AT_ONCE_BYTES or media >= most_media:
            yield group
            group, size, media = [], 0, 0
    yield group


def _why_dropped(one: Input, why: Broken | Dropped) -> tuple[str, str | None]:
    return (BAD_RECORD, str(fault(one.file, *why))) if isinstance(why, Broken) else (why.reason, None)
