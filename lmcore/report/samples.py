"""What a run's model writes. It is kept with the run, so that showing it loads no model."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from pydantic import TypeAdapter, ValidationError

from lmcore.dataset.dataset import Dataset
from lmcore.dataset.samples import ALL_CHATS, SampleReader, StoredSample
from lmcore.recipe import Recipe
from lmcore.report.searches import save_searches
from lmcore.runs.results import TrainingResult
from lmcore.runs.run import Run
from lmcore.storage import layout
from lmcore.storage.opening import open_store

if TYPE_CHECKING:
    from lmcore.models.generate import Sampler

SAMPLES = 3
SAMPLE_TOKENS = 80
Samples = list[dict[str, str]]  # each has `text`, or for a chat or vision model `from`, `answer` and `truth`


def sample_model(recipe: Recipe, training: TrainingResult) -> None:
    run = Run.load(open_store(recipe.output), training.id)
    assert run
    if run.record.recipe.get("embedding"):  # it was trained on pairs
        save_searches(recipe, run)
    elif training.model and not run.store.exists(run.samples_file):
        samples = _generate_samples(recipe, run, training.model)
        run.store.write(run.samples_file, json.dumps(samples).encode(), scratch=layout.LOCKS)


def read_samples(run: Run) -> Samples:
    with suppress(FileNotFoundError, ValidationError):
        return TypeAdapter(Samples).validate_json(run.store.read(run.samples_file))
    return []


def _generate_samples(recipe: Recipe, run: Run, model: str) -> Samples:
    """Return free text, or a chat or vision model's answers beside the true ones."""
    from lmcore.models.generate import Sampler

    sampler = Sampler(model, SAMPLE_TOKENS, device=recipe.train.device)
    dataset = Dataset.open(recipe.output, run.record.dataset if run.has_dataset else None)
    rows = list(_chat_samples(sampler, dataset))
    if not (dataset.manifest.vision and sampler.has_vision):
        for seed in range(0 if rows else SAMPLES):
            sampler.seed = seed
            rows.append({"text": sampler.complete()})
        return rows

    from lmcore.vision.encoder import pad_ids
    from lmcore.vision.tensors import Sample

    for stored in _some_samples(dataset, None):
        sample = Sample(stored.encoded, stored.visuals, pad_ids(dataset.tokenizer))
        question, truth = sample.first_exchange()
        origin = f"{stored.path}, line {stored.line}"
        rows.append(
            {"from": origin, "answer": sampler.reply(question), "truth": dataset.tokenizer.decode(truth)}
        )
    return rows


def _chat_samples(sampler: "Sampler", dataset: Dataset) -> Iterator[dict[str, str]]:
    from lmcore.models.generate import text_inputs

    for (ids, is_answer), _, path, line in _some_samples(dataset, ALL_CHATS):
        start = int(is_answer.argmax())
        end = start + int(np.append(is_answer[start:], False).argmin())
        answer = sampler.generate(text_inputs(ids[:start].tolist()), default_temperature=0)
        decode = dataset.tokenizer.decode
        yield {"from": f"{path}, line {line}", "answer": decode(answer), "truth": decode(ids[start:end])}


def _some_samples(dataset: Dataset, chat_source: str | None) -> Iterator[StoredSample]:
    """Yield a few held-out samples, or if there are none, some that were trained on."""
    for split in ("validation", "train"):
        reader = SampleReader(
            dataset.store, dataset.manifest, split, 0, answered_only=True, source=chat_source
        )
        if len(reader):
            yield from map(reader.sample, range(min(SAMPLES, len(reader))))
            return
