"""The report's sections about a finished run."""

import json
from pathlib import Path

from lmcore.dataset.dataset import Dataset
from lmcore.recipe import Recipe
from lmcore.report.sections import Section, picture, table
from lmcore.runs.run import Run, TrainingResult
from lmcore.storage import layout
from lmcore.storage.opening import open_store

SAMPLES = 3
SAMPLE_TOKENS = 80


def curves(png: str | Path) -> Section:
    return picture("curves", "Loss and learning rate", Path(png).read_bytes())


def training_sections(recipe: Recipe, training: TrainingResult) -> list[Section]:
    run = Run.load(open_store(recipe.output), training.id)
    assert run
    store = run.store
    samples_file = f"{run.folder}/samples.json"
    if not store.exists(samples_file):  # kept, so that a night with nothing to do loads no model
        store.write(samples_file, json.dumps(_generate_samples(recipe, run)).encode(), scratch=layout.LOCKS)
    facts = {
        "run": training.id,
        "steps": training.steps,
        "parameters": training.parameters,
        "peak rate": training.peak_lr,
        "loss": training.loss,
        "validation loss": training.validation_loss,
    }
    sections = [table("training", "Training", [facts])]
    if store.exists(run.plot_file):
        sections.append(curves(store.fetch(run.plot_file)))
    return [*sections, table("generated", "Generated samples", json.loads(store.read(samples_file)))]


def _generate_samples(recipe: Recipe, run: Run) -> list[dict[str, str]]:
    """Return the rows of a table: free text, or a vision model's answers beside the true ones."""
    from lmcore.models.generate import Sampler

    sampler = Sampler(run.path("model"), SAMPLE_TOKENS, device=recipe.train.device)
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
