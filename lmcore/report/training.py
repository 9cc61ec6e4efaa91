"""The report's sections about a finished run."""

import json
from pathlib import Path
from typing import Any

from lmcore.dataset.dataset import Dataset
from lmcore.recipe import Recipe
from lmcore.report.sections import Section, picture, table

SAMPLES, SAMPLE_TOKENS = 3, 80


def curves(png: str | Path) -> Section:
    return picture("curves", "Loss and learning rate", Path(png).read_bytes())


def training_sections(recipe: Recipe, training: dict[str, Any]) -> list[Section]:
    folder = Path(training["path"])
    if not (folder / "samples.json").exists():  # kept, so that a night with nothing to do loads no model
        draft = folder / "samples.json.draft"
        draft.write_text(json.dumps(_generate(recipe, training)))
        draft.replace(folder / "samples.json")
    facts = {
        "run": training["id"],
        "steps": training["steps"],
        "parameters": training["parameters"],
        "peak rate": training["peak_lr"],
        "loss": training["loss"],
        "validation loss": training["validation_loss"],
    }
    return [
        table("training", "Training", [facts]),
        *([curves(folder / "metrics.png")] if (folder / "metrics.png").exists() else []),
        table("generated", "Generated samples", json.loads((folder / "samples.json").read_text())),
    ]


def _generate(recipe: Recipe, training: dict[str, Any]) -> list[dict[str, str]]:
    from lmcore.training.generate import Sampler

    sampler = Sampler(training["model"], SAMPLE_TOKENS, device=recipe.train.device)
    dataset = Dataset.open(
        recipe.output,
        training["dataset"] if Path(recipe.output, "versions", training["dataset"]).exists() else None,
    )
    if not (dataset.manifest.vision and sampler.sees):
        written = []
        for sampler.seed in range(SAMPLES):
            written.append({"text": sampler.complete()})
        return written

    from lmcore.vision.encoder import pad_ids
    from lmcore.vision.reading import SampleReader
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
