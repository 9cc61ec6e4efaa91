"""What `lmcore init` prints."""

from typing import Any

from flows.cli.views.common import short_path
from lmcore.base.terminal import one_line


def describe_starter(chosen: dict[str, Any]) -> str:
    recipe = short_path(chosen["recipe"])
    lines = [f"Wrote {recipe}:", *(f"  {one_line(note)}" for note in chosen["notes"])]
    for title, items in (
        ("Left out", chosen["left_out"]),
        ("Passed over", list(map(short_path, chosen["passed_over"]))),
    ):
        if items:
            lines += [f"{title}:", *(f"  {one_line(item)}" for item in items[:10])]
            lines += [f"  and {len(items) - 10:,} more (see --json)"] * (len(items) > 10)
    steps = f"`lmcore inspect {recipe}` to see documents"
    if "vision" in chosen:
        steps = f"`lmcore prepare {recipe}`, and `lmcore inspect {recipe}` to see samples"
    steps += f", then `lmcore run {recipe}`" * chosen.get("trainable", True)
    return "\n".join([*lines, f"Next: {steps}."])
