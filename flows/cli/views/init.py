"""What `lmcore init` prints."""

from flows.cli.views.common import short_path
from lmcore.base.terminal import one_line
from lmcore.commands.init.drafting import Starter, VisionStarter

MAX_LISTED = 10


def describe_starter(starter: Starter) -> str:
    recipe = short_path(starter.recipe)
    lines = [f"Wrote {recipe}:", *(f"  {one_line(note)}" for note in starter.notes)]
    passed_over = [f"{short_path(path)}: {starter.passed_over_because[path]}" for path in starter.passed_over]
    for title, items in (("Left out", starter.left_out), ("Passed over", passed_over)):
        if items:
            lines += [f"{title}:", *(f"  {one_line(item)}" for item in items[:MAX_LISTED])]
        if len(items) > MAX_LISTED:
            lines.append(f"  and {len(items) - MAX_LISTED:,} more (see --json)")
    steps = f"`lmcore inspect {recipe}` to see documents"
    if isinstance(starter, VisionStarter):
        steps = f"`lmcore prepare {recipe}`, and `lmcore inspect {recipe}` to see samples"
    if not isinstance(starter, VisionStarter) or starter.trainable:
        steps += f", then `lmcore run {recipe}`"
    return "\n".join([*lines, f"Next: {steps}."])
