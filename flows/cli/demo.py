"""`lmcore demo`: the whole pipeline on data that needs no download."""

import json
from pathlib import Path

from flows.cli.views.common import short_path
from flows.cli.views.run import describe_result
from flows.serve.connection import connected
from lmcore.commands.demo.files import PROMPT, write_demo


def run_demo(folder: Path) -> tuple[dict[str, object], str]:
    """Run both of the demo's recipes, and return what to print with --json and without."""
    folder = folder.absolute()
    write_demo(folder)
    with connected() as flows:
        text, vision = (flows.pipeline(str(folder / name)) for name in ("text.yaml", "vision.yaml"))
    from lmcore.models.generate import Sampler

    # The model may end its document at once, so the longest of a few samples is shown.
    samples = (Sampler(text.training.model, max_tokens=60, seed=seed).complete(PROMPT) for seed in range(3))
    sample = PROMPT + max(samples, key=len)
    lines = [describe_result(text), describe_result(vision), "", "Pictures and clips that it has not seen:"]
    sampler, answers = Sampler(vision.training.model), []
    for row in map(json.loads, (folder / "unseen.jsonl").read_text().splitlines()):
        kind = "image" if "image" in row else "video"
        answers.append(row | {"answer": sampler.answer(row["prompt"], **{kind: folder / row[kind]})})
        lines.append(f"  {row[kind]}  {row['prompt']} {answers[-1]['answer']} (truth: {row['text']})")
    lines += [
        f"\nSample: {sample}\n",
        f"The results are in {short_path(str(folder))}. Edit text.yaml or vision.yaml there and `lmcore run` it "
        "to see that only what changed is redone.",
    ]
    result = text.model_dump() | {"sample": sample, "vision": vision.model_dump() | {"answers": answers}}
    return result, "\n".join(lines)
