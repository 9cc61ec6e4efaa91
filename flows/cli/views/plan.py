"""What `lmcore plan` prints."""

from typing import Any

from flows.cli.views.common import counted, size
from lmcore.base.terminal import one_line


def describe_change(change: dict[str, str]) -> str:
    return one_line(
        f"{change['change']} {change['what']}" + (f" ({change['detail']})" if change["detail"] else "")
    )


def describe_plan(plan: dict[str, Any]) -> str:
    if plan["up_to_date"]:
        return f"Nothing to redo: {counted(plan['files']['reused'], 'file')} reused.\nTraining: {plan['training']}"
    why = [*plan["reasons"], *map(describe_change, plan["changes"][:20])]
    why += [f"and {len(plan['changes']) - 20:,} more (see --json)"] * (len(plan["changes"]) > 20)
    work = [
        stage if stage in ("build vocabulary", "export") else f"{stage}: {counted(count, 'file')}"
        for stage, count in plan["stages"].items()
        if count
    ]
    free = "" if plan["free_bytes"] is None else f"; {size(plan['free_bytes'])} is free"
    free += ", which is not enough" if free and plan["disk_bytes"] > plan["free_bytes"] else ""
    return "\n".join(
        [
            "Why",
            *(f"  {line}" for line in why),
            f"To do ({counted(plan['files']['reused'], 'file')} reused)",
            *(f"  {line}" for line in [*work, "publish"]),
            f"Disk: about {size(plan['disk_bytes'])} more{free}",
            f"Training: {plan['training']}",
        ]
    )
