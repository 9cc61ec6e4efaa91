"""The report's sections about a finished run."""

import json
from pathlib import Path

from lmcore.dataset.dataset import Dataset
from lmcore.recipe import Recipe
from lmcore.report.sections import Section, picture, table
from lmcore.runs.results import TrainingResult
from lmcore.storage.store import open_store

SAMPLES, SAMPLE_TOKENS = 3, 80


def curves(png: str | Path) -> Section:
    return picture("curves", "Loss and learning rate", Path(png).read_bytes())


def training_sections(recipe: Recipe, training: TrainingResult) -> list[Section]:
    store, folder = open_store(recipe.output), f"runs/{training.id}"
    if not store.exists(f"{folder}/samples.json"):  # kept, so that a night with nothing to do loads no model
        store.write(
            f"{folder}/samples.json", json.dumps(_generate(recipe, training)).encode(), scratch=".locks"
        )
    facts = {
        "run": training.id,
        "steps": training.steps,
        "parameters": training.parameters,
        "peak rate": training.peak_lr,
        "loss": training.loss,
        "validation loss": training.validation_loss,
    }
    return [
        table("training", "Training", [facts]),
        *([curves(store.fetch(plot))] if store.exists(plot := f"{folder}/metrics.png") else []),
        table("generated", "Generated samples", json.loads(store.read(f"{folder}/samples.json"))),
    ]


def _generate(recipe: Recipe, training: TrainingResult) -> list[dict[str, str]]:
    from lmcore.models.generate import Sampler

    sampler = Sampler(training.model, SAMPLE_TOKENS, device=recipe.train.device)
    dataset = Dataset.open(
        recipe.output,
        training.dataset if open_store(recipe.output).exists(f"versions/{training.dataset}") else None,
    )
    if not (dataset.manifest.vision and sampler.has_vision):
        written = []
        for sampler.seed in range(SAMPLES):
            written.append({"text": sampler.complete()})
        return written

    from lmcore.dataset.samples import SampleReader
    from lmcore.vision.encoder import pad_ids
    from lmcore.vision.tensors import Sample

    readers = (
        SampleReader(dataset.store, dataset.manifest, split, 0, answered_only=True)
        for split in ("validation", "train")
    )
    reader, rows = next(filter(len, readers)), []
    for stored in map(reader.sample, range(min(SAMPLES, len(reader)))):
        sample = Sample(stored.encoded, stored.visuals, pad_ids(dataset.tokenizer))
        question, truth = sample.first_exchange()
        answer = sampler.reply(question)
        rows.append(
            {
                "from": f"{stored.path}, line {stored.line}",
                "answer": answer,
                "truth": dataset.tokenizer.decode(truth),
            }
        )
    return rows
