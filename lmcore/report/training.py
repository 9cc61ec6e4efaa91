"""The report's sections about a finished run."""

import json
from collections.abc import Iterator
from pathlib import Path

from lmcore.dataset.dataset import Dataset
from lmcore.recipe import Recipe
from lmcore.report.sections import Section, picture, table
from lmcore.runs.results import TrainingResult
from lmcore.runs.run import Run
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
    # The samples are kept, so that a night with nothing to do loads no model.
    if training.model and not store.exists(samples_file):
        samples = _generate_samples(recipe, run, training.model)
        store.write(samples_file, json.dumps(samples).encode(), scratch=layout.LOCKS)
    facts = {
        "run": run.label,
        "steps": training.steps,
        "parameters": training.parameters,
        "peak rate": training.peak_lr,
        "loss": training.loss,
        "validation loss": training.validation_loss,
    }
    decision = {
        "promoted": "yes" if training.promoted else "no",
        "why": training.reason,
        "the model is run": training.current,
    }
    sections = [table("training", "Training", [facts]), table("decision", "Decision", [decision])]
    if scores := list(_scores(training)):
        sections.append(table("scores", "Bits per byte on held-out text (lower is better)", scores))
    if store.exists(run.plot_file):
        sections.append(curves(store.fetch(run.plot_file)))
    if store.exists(samples_file):
        sections.append(table("generated", "Generated samples", json.loads(store.read(samples_file))))
    return sections


def _scores(training: TrainingResult) -> Iterator[dict[str, object]]:
    if not (evaluation := training.evaluation):
        return
    for name, after in evaluation.after.sets.items():
        before = evaluation.before.sets.get(name) if evaluation.before else None
        yield {
            "set": name,
            "items": after.items,
            "before": before.bits_per_byte if before else None,
            "after": after.bits_per_byte,
            "accuracy": after.accuracy,
        }


def _generate_samples(recipe: Recipe, run: Run, model: str) -> list[dict[str, str]]:
    """Return the rows of a table: free text, or a vision model's answers beside the true ones."""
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
