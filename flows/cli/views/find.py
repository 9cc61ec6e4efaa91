"""What `lmcore find` prints. It never repeats the text, which may be a secret."""

from flows.cli.views.common import short_path
from lmcore.base.terminal import one_line
from lmcore.commands.find import Findings
from lmcore.dataset.searching import KEPT_SAMPLE, REWRITTEN
from lmcore.report.words import counted

MAX_LISTED = 20
FATES = {
    "train": "for training",
    "validation": "for validation",
    KEPT_SAMPLE: "a vision sample",
    REWRITTEN: "taken out by a filter, and still in the cache",
}


def describe_found(found: Findings) -> str:
    lines = [
        f"Found in {counted(found.count, 'document')}:"
        if found.count
        else "No document of any version has it."
    ]
    for document in found.documents[:MAX_LISTED]:
        fate = FATES.get(document.fate) or f"dropped as {document.fate}, and still in the cache"
        versions = (
            document.versions[0]
            if len(document.versions) == 1
            else counted(len(document.versions), "version")
        )
        lines.append(
            one_line(f"  {document.source}: {document.path}, line {document.line} ({fate}; in {versions})")
        )
    if found.documents[MAX_LISTED:]:
        lines.append("  and more (see --json)")
    if found.versions:
        lines.append("Versions:")
    for version in found.versions:
        lines.append(f"  {version.id}  {version.kept_because or '`lmcore gc` would remove it'}")
    if found.versions:
        lines.append(
            "Runs that trained on a version with it:" if found.runs else "No run trained on it there."
        )
    for run in found.runs:
        how = f"began with a model from run {run.through}" if run.through else f"read {run.dataset}"
        lines.append(one_line(f"  {run.name or run.id}  {how}"))
    if unknown := found.unknown_runs:
        runs = ", ".join(unknown[:5]) + (" and more" if unknown[5:] else "")
        lines.append(f"Unknown for {counted(len(unknown), 'run')}, whose data has been removed: {runs}")
    if found.other_files:
        lines.append("Also in these files:")
    lines += [one_line(f"  {short_path(path)}") for path in found.other_files[:MAX_LISTED]]
    if found.other_files[MAX_LISTED:]:
        lines.append(f"  and {len(found.other_files) - MAX_LISTED:,} more (see --json)")
    if not (found.count or found.other_files):
        lines.append("Nor has any other file in the output or in lmcore's home folder.")
    return "\n".join(lines)
