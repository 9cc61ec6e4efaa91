"""What `lmcore plan` prints."""

from collections.abc import Iterator

from flows.cli.views.common import size
from lmcore.base.terminal import one_line
from lmcore.commands.plan import Plan
from lmcore.report.words import counted, duration

MAX_CHANGES = 20


def describe_plan(plan: Plan) -> str:
    reused = counted(plan.files.reused, "file")
    if plan.up_to_date:
        return "\n".join([f"Nothing to redo: {reused} reused.", *_training(plan)])
    lines = ["Why", *(f"  {reason}" for reason in plan.reasons)]
    for change in plan.changes[:MAX_CHANGES]:
        detail = f" ({change.detail})" if change.detail else ""
        lines.append(one_line(f"  {change.change} {change.what}{detail}"))
    if len(plan.changes) > MAX_CHANGES:
        lines.append(f"  and {len(plan.changes) - MAX_CHANGES:,} more (see --json)")
    lines.append(f"To do ({reused} reused)")
    for stage, count in plan.stages.items():
        if count and stage in ("build vocabulary", "export"):
            lines.append(f"  {stage}")
        elif count:
            lines.append(f"  {stage}: {counted(count, 'file')}")
    disk = f"Disk: about {size(plan.disk_bytes)} more"
    if plan.free_bytes is not None:
        disk += f"; {size(plan.free_bytes)} is free"
        disk += ", which is not enough" if plan.disk_bytes > plan.free_bytes else ""
    return "\n".join([*lines, "  publish", disk, *_training(plan)])


def _training(plan: Plan) -> Iterator[str]:
    yield f"Training: {plan.training}"
    if plan.obstacle:
        yield one_line(f"  It would be refused. {plan.obstacle}")
    if run := plan.forecast:
        epochs = f"{run.epochs:.3g}" if run.epochs < 100 else f"{run.epochs:,.0f}"
        yield f"  {run.parameters:,} parameters, {counted(run.steps, 'step')}, {epochs} epochs"
        memory = f"{size(run.memory_bytes)} of its {size(run.available_bytes)} of memory"
        yield f"  about {duration(run.seconds)} on {run.device}, in about {memory}"
        if not plan.up_to_date:
            yield "  These are rough until the dataset is prepared."
