"""What a run's model writes. It is kept with the run, so that showing it loads no model."""

import json
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from lmcore.dataset.dataset import Dataset
from lmcore.recipe import Recipe
from lmcore.runs.results import TrainingResult
from lmcore.runs.run import Run
from lmcore.storage import layout
from lmcore.storage.opening import open_store

SAMPLES = 3
SAMPLE_TOKENS = 80
Samples = list[dict[str, str]]  # each has `text`, or for a vision model `from`, `answer` and `truth`


def sample_model(recipe: Recipe, training: TrainingResult) -> None:
    run = Run.load(open_store(recipe.output), training.id)
    assert run
    if training.model and not run.store.exists(run.samples_file):
        samples = _generate_samples(recipe, run, training.model)
        run.store.write(run.samples_file, json.dumps(samples).encode(), scratch=layout.LOCKS)


def read_samples(run: Run) -> Samples:
    with suppress(FileNotFoundError, ValidationError):
        return TypeAdapter(Samples).validate_json(run.store.read(run.samples_file))
    return []


def _generate_samples(recipe: Recipe, run: Run, model: str) -> Samples:
    """Return free text, or a vision model's answers beside the true ones."""
    from lmcore.models.generate import Sampler

    sampler = Sampler(model, SAMPLE_TOKENS, device=recipe.train.device)
    dataset = Dataset.open(recipe.output, run.record.dataset if run.has_dataset else None)
    rows = []
    if not (dataset.manifest.vision and sampler.has_vision):
        for seed in range(SAMPLES):
            sampler.seed = seed
            rows.append({"text": sampler.complete()})
        return rows

    from lmcore.dataset.samples import SampleReader
    from lmcore.vision.encoder import pad_ids
    from lmcore.vision.tensors import Sample

    reader = SampleReader(dataset.store, dataset.manifest, "validation", 0, answered_only=True)
    if not len(reader):
        reader = SampleReader(dataset.store, dataset.manifest, "train", 0, answered_only=True)
    for stored in map(reader.sample, range(min(SAMPLES, len(reader)))):
        sample = Sample(stored.encoded, stored.visuals, pad_ids(dataset.tokenizer))
        question, truth = sample.first_exchange()
        origin = f"{stored.path}, line {stored.line}"
        rows.append(
            {"from": origin, "answer": sampler.reply(question), "truth": dataset.tokenizer.decode(truth)}
        )
    return rows
