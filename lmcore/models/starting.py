"""The model that a run starts from: random weights, the recipe's saved model, or an earlier run's."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from lmcore.base.errors import InputError
from lmcore.dataset.dataset import Dataset
from lmcore.models.building import build_model, fit_embeddings
from lmcore.models.configs import CONVENTIONS, TRAINED_LENGTH, build_config, context_of, has_vision
from lmcore.models.loading import merge_adapter
from lmcore.models.lora import includes_parents
from lmcore.models.settings import ModelSettings
from lmcore.retrieval.settings import Conventions, EmbeddingSettings
from lmcore.runs.run import Run
from lmcore.runs.settings import TrainSettings


class Start(NamedTuple):
    settings: ModelSettings
    seq_length: int  # to build it for
    adapter: Path | None  # to merge into it
    is_from_scratch: bool  # whether the first of its line began with random weights


def find_start(model: ModelSettings, train: TrainSettings, run: Run, dataset: Dataset) -> Start:
    manifest = dataset.manifest
    settings, adapter = model.for_pairs_with_media() if manifest.has_pairs_with_media else model, None
    if run.start_folder:
        parent = Path(run.store.fetch(run.start_folder))
        # The base with the adapter is exact, where the merged weights may be rounded or not saved at all.
        if model.path and includes_parents(parent / "adapter"):
            adapter = parent / "adapter"
        else:
            settings = ModelSettings(path=str(parent))
    seq_length = train.seq_length
    if manifest.vision and not settings.path:
        seq_length = max(seq_length, manifest.vision.settings["max_length"])
    if manifest.media and not has_vision(build_config(settings, seq_length, None, run.revision)):
        what = "pictures or clips" if manifest.pairs else "vision samples"
        raise InputError(f"The dataset has {what}, which this model cannot see. Set model.type: qwen3_vl.")
    if longest := manifest.longest_chat:
        if not settings.path:
            seq_length = max(seq_length, longest)
        if longest > (context := context_of(build_config(settings, seq_length, None, run.revision))):
            raise InputError(
                f"A chat sample has {longest:,} tokens, but this model takes {context:,}. "
                f"Set `max_length: {context}` on the chat sources."
            )
    return Start(settings, seq_length, adapter, is_from_scratch=not model.path)


def build_start(
    start: Start, train: TrainSettings, embedding: EmbeddingSettings, run: Run, dataset: Dataset
) -> Any:
    """Return the model as it is before the run's first step, on the CPU. Every call gives the same weights."""
    torch.manual_seed(train.seed)
    model = build_model(
        start.settings,
        start.seq_length,
        dataset.tokenizer,
        run.revision,
        needs_head=not dataset.manifest.pairs,
    )
    if start.adapter:
        model = merge_adapter(model, start.adapter).requires_grad_(True)
    # The checkpoints of format 1 fit the model as that release built it.
    fit_embeddings(model, dataset.tokenizer, may_grow=not (train.lora or run.record.format == 1))
    if start.is_from_scratch or hasattr(model.config, TRAINED_LENGTH):
        lengths = train.seq_length, dataset.manifest.longest_chat, getattr(model.config, TRAINED_LENGTH, 0)
        setattr(model.config, TRAINED_LENGTH, max(lengths))
    vars(model.config).pop(CONVENTIONS, None)
    if dataset.manifest.pairs:
        conventions = Conventions(
            **dict(embedding) | dataset.manifest.settings["embedding"], max_length=train.seq_length
        )
        setattr(model.config, CONVENTIONS, conventions.model_dump(mode="json"))
    return model
