"""A model's card: the README.md in its folder."""

import io
import json
import re
from collections.abc import Iterable, Iterator

from ruamel.yaml import YAML

from lmcore.base.terminal import one_line
from lmcore.dataset.manifest import Manifest
from lmcore.runs.records import BEST, LAST, Evaluation, SetScore
from lmcore.runs.run import Run

LOADING_TO_EMBED = """\
## Loading it

```python
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(".")  # this folder
similarities = model.similarity(model.encode_query(["a query"]), model.encode_document(["a document"]))
```
"""


def write_cards(run: Run, manifest: Manifest, evaluation: Evaluation) -> None:
    for folder in filter(run.has_model, (LAST, BEST)):
        card = "\n".join(_lines(run, folder, manifest, evaluation))
        run.write(f"{folder}/README.md", f"{card}\n".encode())


def _lines(run: Run, folder: str, manifest: Manifest, evaluation: Evaluation) -> Iterator[str]:
    record, base = run.record, run.record.recipe.get("model", {}).get("path")
    assert record.outcome
    has_vision = bool(manifest.vision)
    if manifest.pairs:
        yield "---\nlibrary_name: sentence-transformers\npipeline_tag: sentence-similarity"
    else:
        yield "---\nlibrary_name: transformers"
        yield f"pipeline_tag: {'image-text-to-text' if has_vision else 'text-generation'}"
    if base and run.revision:  # the hub refuses a card whose base_model is not one of its names
        yield f"base_model: {json.dumps(base)}"
    yield f"---\n\n# {_text(run.label)}\n"

    step = record.outcome.steps if folder == LAST else record.outcome.best_step
    origin = "random weights"
    if base:
        origin = _text(base) + (f" at revision {run.revision}" if run.revision else "")
    if record.started_from:
        origin = f"the model of run {record.started_from}, whose line began with {origin}"
    yield (
        f"lmcore trained this model of {record.outcome.parameters:,} parameters from {origin}. "
        f"These are its weights after step {step:,} of {record.outcome.steps:,}.\n"
    )
    yield from [LOADING_TO_EMBED] if manifest.pairs else _loading(run.weight_sizes(folder), has_vision)

    yield "## Scores\n"
    if folder == evaluation.folder:
        yield from _scores(evaluation)
    else:
        yield f"The run was scored at step {evaluation.step:,}, whose model is in `../{evaluation.folder}`.\n"

    yield f"## Data\n\nIt trained on version {manifest.id} of its dataset.\n"
    yield "| Source | Documents | Training tokens | Epochs |\n|---|---|---|---|"
    for name, entry, files in manifest.by_source():
        tokens = sum(file.tokens for file in files if file.split == "train")
        yield f"| {_text(name)} | {entry.kept:,} | {tokens:,} | {record.outcome.epochs.get(name, 0):.3g} |"

    yaml, recipe = YAML(typ="safe", pure=True), io.StringIO()
    yaml.dump(record.recipe or record.settings, recipe)
    yield "\n## Recipe\n\nThe paths of the inputs are left out.\n"
    yield from (f"    {line}" for line in recipe.getvalue().splitlines())  # no text can end an indented block


def _loading(weights: Iterable[str], has_vision: bool) -> Iterator[str]:
    auto = "AutoModelForImageTextToText" if has_vision else "AutoModelForCausalLM"
    yield "## Loading it\n\n```python"
    if any("/" not in name for name in weights):
        yield f"from transformers import {auto}, AutoTokenizer\n"
        load = f"{auto}.from_pretrained(folder)"
    else:
        yield "from peft import AutoPeftModel\nfrom transformers import AutoTokenizer\n"
        load = 'AutoPeftModel.from_pretrained(f"{folder}/adapter")'
    yield f'folder = "."  # this one\ntokenizer = AutoTokenizer.from_pretrained(folder)\nmodel = {load}\n```\n'


def _scores(evaluation: Evaluation) -> Iterator[str]:
    def cell(score: SetScore | None) -> str:
        if not score:
            return ""
        details = [] if score.accuracy is None else [f"accuracy {score.accuracy:.1%}"]
        details += [f"recall@{k} {recall:.1%}" for k, recall in (score.recall_at or {}).items()]
        return ", ".join([f"{score.score:.3f}", *details])

    if not evaluation.after.sets:
        yield "No text was held out, so it has none.\n"
        return
    before = evaluation.before.sets if evaluation.before else {}
    measure = evaluation.after.measure
    yield f"These are {measure.name} on text that it did not train on. {measure.better.capitalize()}.\n"
    yield "| Set | Items | Before | After |\n|---|---|---|---|"
    for name, score in evaluation.after.sets.items():
        yield f"| {_text(name)} | {score.items:,} | {cell(before.get(name))} | {cell(score)} |"
    yield ""


def _text(text: str) -> str:
    """Escape users' text, so that Markdown shows it as it is."""
    return re.sub(r"[\\`*_\[\]<>|&#!~$:@]", lambda match: f"\\{match[0]}", one_line(text))
