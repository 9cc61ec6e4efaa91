"""The recipe: one YAML file, with a profile and overrides laid over it, checked before any work."""

import glob
import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from lmcore.base.errors import InputError, matches_nothing, needs_extra
from lmcore.base.machine import available_cores
from lmcore.base.recipe_layers import apply_layer, find_profile, parse_overrides, read_recipe
from lmcore.base.redaction import with_variables
from lmcore.base.settings import RecipePath, Settings, parse
from lmcore.base.urls import is_url
from lmcore.cleaning.settings import CleanSettings
from lmcore.export.settings import TEXT_ONLY, ExportSettings
from lmcore.models.settings import ModelSettings
from lmcore.retrieval.settings import EmbeddingSettings
from lmcore.runs.schedule import ScheduleSettings
from lmcore.runs.settings import (
    SHARDING_IS_FOR,
    OptimizerSettings,
    PromoteSettings,
    SchedulerSettings,
    TrainSettings,
)
from lmcore.sources.kinds import leads_into_container
from lmcore.sources.settings import EvaluationSet, FileSettings, Source, SplitSettings
from lmcore.storage import layout
from lmcore.tokenizer.settings import TokenizerSettings
from lmcore.vision.settings import VISION, EncoderSettings, VisionSettings

if TYPE_CHECKING:
    from lmcore.sources.readers.records import Request

CLUSTER = re.compile(r"local|((tcp|tls|wss?|ucxx?)://)?[^/\s]+:\d{1,5}")


class Recipe(Settings):
    output: RecipePath
    sources: dict[str, Source] = Field(default_factory=dict)
    bad_records: Literal["stop", "skip"] = "stop"
    clean: CleanSettings = Field(default_factory=CleanSettings)
    split: SplitSettings = Field(default_factory=SplitSettings)
    tokenizer: TokenizerSettings = Field(default_factory=TokenizerSettings)
    vision: VisionSettings | None = None
    embedding: EmbeddingSettings = Field(default_factory=EmbeddingSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    scheduler: SchedulerSettings = Field(default_factory=SchedulerSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    evaluate: dict[str, EvaluationSet] = Field(default_factory=dict)
    promote: PromoteSettings = Field(default_factory=PromoteSettings)
    export: ExportSettings | None = None
    keep_versions: int = Field(3, ge=1)
    keep_runs: int | None = Field(None, ge=1)
    workers: int | None = Field(None, ge=1, le=4096)
    cluster: str | None = None
    schedule: ScheduleSettings | None = None
    profiles: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    _file: Path = PrivateAttr()
    _is_dict: bool = PrivateAttr(False)

    @property
    def file(self) -> Path:
        return self._file

    @property
    def is_dict(self) -> bool:
        """Whether it was given as a dict, in which case `file` only stands for its folder and its name."""
        return self._is_dict

    @property
    def worker_count(self) -> int:
        return self.workers or available_cores()

    @property
    def extraction_processes(self) -> int:
        """How many child processes may extract text for one process's jobs. A cluster has a process for each core."""
        return 1 if self.cluster else min(self.worker_count, available_cores())

    @property
    def has_chats(self) -> bool:
        return any(source.kind == "chat" for source in self.sources.values())

    @property
    def has_pairs(self) -> bool:
        """Whether it trains a model for retrieval. If one source is of pairs, all are."""
        return any(source.kind == "pairs" for source in self.sources.values())

    @property
    def media_sources(self) -> list[str]:
        """The names of the sources whose rows may show pictures and clips."""
        if self.has_pairs:
            return sorted(self.sources)
        return [VISION] if self.vision else []

    @property
    def media_settings(self) -> EncoderSettings | None:
        """How those pictures and clips are decoded."""
        return self.embedding.encoder if self.has_pairs else self.vision

    @property
    def all_sources(self) -> dict[str, Source | VisionSettings]:
        """The text sources in the order of their names, and then the vision samples."""
        sources: dict[str, Source | VisionSettings] = dict(sorted(self.sources.items()))
        if self.vision:
            sources[VISION] = self.vision
        return sources

    @property
    def inputs(self) -> dict[str, FileSettings]:
        """Every section that names files, by its key in the recipe."""
        sources = {f"sources.{name}": source for name, source in self.sources.items()}
        sets = {f"evaluate.{name}": settings for name, settings in self.evaluate.items()}
        others = {"vision": self.vision, "clean.decontaminate": self.clean.decontaminate}
        return {**sources, **sets, **{key: settings for key, settings in others.items() if settings}}

    def request_for(self, name: str) -> "Request":
        # These load Arrow, and a wrong recipe need not.
        from lmcore.chat.messages import column_names
        from lmcore.sources.readers.records import Request

        source = self.sources[name]
        metadata = self.clean.metadata_fields if source.filters else ()
        if source.kind == "pairs":
            return Request.of(source, (), metadata=metadata, whole_rows=True)
        if source.kind == "chat":
            names = column_names(source.columns)
            fields = (*names["messages"], *names["completion"])
            return Request.of(
                source, fields, metadata=metadata, keep=source.keep, whole_rows=True, chat_columns=names
            )
        return Request.of(
            source, source.text, separator=source.separator, metadata=metadata, keep=source.keep
        )

    def for_run(self, settings: Mapping[str, Any]) -> Self:
        """Return the recipe with an earlier run's recorded settings for its model, on this recipe's device."""
        train = TrainSettings(**settings["train"] | {"device": self.train.device})
        model, promote = ModelSettings(**settings["model"]), PromoteSettings(**settings["promote"])
        embedding = EmbeddingSettings(**settings.get("embedding", {}))
        return self.model_copy(
            update={"model": model, "train": train, "promote": promote, "embedding": embedding}
        )

    def not_given(self, settings: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Return those of some settings, by section, whose keys the recipe does not give."""
        return {
            name: {
                key: value for key, value in keys.items() if key not in getattr(self, name).model_fields_set
            }
            for name, keys in settings.items()
        }

    def with_derived(self, derived: Mapping[str, Mapping[str, Any]]) -> Self:
        """Return the recipe with further settings, where it does not give its own."""
        sections = {
            name: getattr(self, name).model_copy(update=keys)
            for name, keys in self.not_given(derived).items()
        }
        return self.model_copy(update=sections)

    def check_paths_exist(self) -> None:
        """Refuse a local path that is not there. This is the commonest mistake, and needs no listing."""
        for key, source in self.inputs.items():
            for path in source.path:
                is_plain = not (is_url(path) or glob.has_magic(path) or leads_into_container(path))
                if is_plain and not os.path.lexists(path):
                    raise InputError(f"{key}.path: {matches_nothing(path)}")

    def check_prefect_can_name_it(self) -> None:
        if re.search("[\udc80-\udcff]", str(self.file)):
            raise InputError(
                f"The path {self.file} is not valid UTF-8, so Prefect cannot record it. Rename it."
            )

    def check_extras(self) -> None:
        for wanted, what, module, extra in (
            (self.cluster, "`cluster`", "prefect_dask", "dask"),
            (self.train.tensorboard, "train.tensorboard", "tensorboard", "tensorboard"),
        ):
            if wanted and not importlib.util.find_spec(module):
                raise InputError(needs_extra(what, extra))

    @field_validator("output", mode="before")
    @classmethod
    def _one_place(cls, output: object) -> object:
        if "::" in str(output):
            raise ValueError(
                f"should be a folder or an s3:// URL, but {output!r} chains file systems with ::"
            )
        return output

    @field_validator("workers", mode="before")
    @classmethod
    def _auto_workers(cls, workers: object) -> object:
        return None if workers == "auto" else workers

    @field_validator("cluster")
    @classmethod
    def _local_or_an_address(cls, cluster: str) -> str:
        if not CLUSTER.fullmatch(cluster):
            raise ValueError(f"should be local or an address such as tcp://HOST:8786, but is {cluster!r}")
        return cluster

    @field_validator("sources", "evaluate", mode="before")
    @classmethod
    def _drop_null_sources(cls, sources: object) -> object:
        if isinstance(sources, dict):
            return {name: source for name, source in sources.items() if source is not None}
        return sources

    @model_validator(mode="after")
    def _has_input(self) -> Self:
        if not self.sources and not self.vision:
            raise ValueError("it names no input. Add, for example, sources: {books: {path: data/books}}")
        if self.vision and VISION in self.sources:
            raise ValueError(
                "sources.vision has the name that the samples of `vision` go by. Rename the source"
            )
        return self

    @model_validator(mode="after")
    def _pairs_stand_alone(self) -> Self:
        if not self.has_pairs:
            if self.embedding != EmbeddingSettings():
                raise ValueError("`embedding` is for sources with `kind: pairs`, and there is none")
            return self
        others = [f"sources.{name}" for name, source in self.sources.items() if source.kind != "pairs"]
        if self.vision:
            others.append("vision")
        if others:
            raise ValueError(
                f"a model is trained either on pairs or on next tokens, but {others[0]} is not of pairs. "
                "Give it a recipe of its own, whose model can be this one's model.path"
            )
        if self.model.size:
            raise ValueError("model.size has no rules for pairs. Give model.hidden_size, or a model.path")
        if self.evaluate:
            raise ValueError(
                "`evaluate` holds text. For a fixed set of pairs, add a source with `split: validation`"
            )
        return self

    @model_validator(mode="after")
    def _sets_have_names_of_their_own(self) -> Self:
        if shared := sorted(self.evaluate.keys() & self.all_sources.keys()):
            raise ValueError(
                f"evaluate.{shared[0]} has the name of a source, whose score goes by it. Rename one"
            )
        return self

    @model_validator(mode="after")
    def _adapter_has_a_base(self) -> Self:
        if self.train.lora and not self.train.lora.merge and not self.model.path:
            raise ValueError("train.lora.merge is false, so the adapter needs a model.path to be loaded with")
        return self

    @model_validator(mode="after")
    def _can_be_sharded(self) -> Self:
        unfit = {
            "pairs": self.has_pairs,
            "vision": self.vision,
            "adafactor": self.optimizer.type == "adafactor",
        }
        for what, is_used in unfit.items():
            if is_used and self.train.sharding == "full":
                raise ValueError(f"{SHARDING_IS_FOR}, but this recipe has {what}")
        return self

    @model_validator(mode="after")
    def _export_has_text_and_its_own_place(self) -> Self:
        if self.export and not any(source.kind == "text" for source in self.sources.values()):
            raise ValueError(TEXT_ONLY)
        own = (layout.CURRENT, layout.VERSIONS, layout.CACHE, layout.RUNS, layout.MODEL)
        if self.export and any(f"{self.export.path}/".startswith(f"{self.output}/{name}/") for name in own):
            raise ValueError(f"export.path is inside one of the output's own folders ({', '.join(own)})")
        return self

    @model_validator(mode="after")
    def _weights_are_shares(self) -> Self:
        weights = [source.weight for source in self.sources.values() if source.split != "validation"]
        if self.vision and self.vision.weight:
            weights.append(self.vision.weight)
        given = sum(weight for weight in weights if weight is not None)
        if None in weights and given >= 1:
            raise ValueError(
                f"the sources' weights add up to {given:g}, which leaves no share for those without one. "
                "Give every source a weight, or keep the sum under 1."
            )
        if weights and None not in weights and given == 0:
            raise ValueError("every source has weight 0, so there is nothing to train on")
        return self


def load_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any],
    profile: str | None = None,
    overrides: Sequence[str] = (),
) -> Recipe:
    """Read and check a recipe. One that is a mapping counts as a file named `recipe` in the current folder."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(f"A recipe should be a path or a dict, but is {source!r:.60}.")
    if not isinstance(overrides, list | tuple) or not all(isinstance(item, str) for item in overrides):
        raise InputError(
            f"overrides should be a list such as ['optimizer.lr=1e-3'], but is {overrides!r:.60}."
        )
    if isinstance(source, Mapping):
        file, path = "dict", Path.cwd() / "recipe"
        given = _paths_as_text(source)
    else:
        file, path = os.fspath(source), Path(os.path.abspath(os.path.expanduser(source)))
        given = read_recipe(path)
    output = given.get("output") or f"out/{path.stem}"
    given["output"] = output
    if profile is not None:
        given["output"] = f"{str(output).rstrip('/')}-{profile}"
        if isinstance(export := given.get("export"), dict) and export.get("path"):
            given["export"] = export | {"path": f"{str(export['path']).rstrip('/')}-{profile}"}
        given = apply_layer(given, find_profile(given, profile, path))
    given = apply_layer(given, parse_overrides(overrides))
    model, tokenizer = given.get("model"), given.get("tokenizer") or {}
    if given.get("vision") and isinstance(model or {}, dict) and not {"type", "path"} & set(model or {}):
        given["model"] = {"type": "qwen3_vl", **(model or {})}
    sources, scheduler = given.get("sources"), given.get("scheduler") or {}
    kinds = (
        [one.get("kind") for one in sources.values() if isinstance(one, dict)]
        if isinstance(sources, dict)
        else []
    )
    if "pairs" in kinds and isinstance(scheduler, dict) and not scheduler.get("type"):
        given["scheduler"] = scheduler | {"type": "wsd"}  # which ranks better than a cosine, at the same peak
    saved_model = model.get("path") if isinstance(model, dict) else None
    if saved_model and isinstance(tokenizer, dict) and tokenizer.get("type", "pretrained") == "pretrained":
        if tokenizer.get("vocab_size"):
            raise InputError(
                f"{file}: model.path brings its own vocabulary, so tokenizer.vocab_size cannot apply. "
                "Remove it, or pass tokenizer=null."
            )
        given["tokenizer"] = {"type": "pretrained", "path": saved_model, **tokenizer}
    recipe = parse(Recipe, given, f"The recipe {file} is wrong", path.parent)
    recipe._file, recipe._is_dict = path, isinstance(source, Mapping)
    return recipe


def without_secrets(file: str | Path, profile: str | None, overrides: Sequence[str]) -> list[str]:
    """Return overrides that give the same recipe and hold no URL's credentials, since Prefect stores them."""
    safe = list(overrides)
    for index, override in enumerate(overrides):
        if (replaced := with_variables(override)) != override:
            trial = [*safe[:index], replaced, *safe[index + 1 :]]
            with suppress(InputError):  # variables expand in paths alone
                if load_recipe(file, profile, trial) == load_recipe(file, profile, safe):
                    safe = trial
    return safe


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _paths_as_text(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_paths_as_text(inner) for inner in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
