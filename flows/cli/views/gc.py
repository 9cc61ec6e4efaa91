"""What `lmcore gc` prints."""

from flows.cli.views.common import size
from lmcore.commands.gc import Collected
from lmcore.report.words import counted


def describe_garbage(garbage: Collected) -> str:
    verb = "Would remove" if garbage.dry_run else "Removed"
    amounts = f"{counted(len(garbage.versions), 'version')} and {counted(garbage.files, 'file')}"
    lines = [f"{verb} {amounts}, {size(garbage.bytes)}."]
    lines += [f"  {verb.lower()} {id}" for id in garbage.versions]
    lines += [f"  {verb.lower()} the weights of run {id}" for id in garbage.runs]
    lines += [f"  kept {id}: {why}" for id, why in garbage.kept.items()]
    return "\n".join(lines)
