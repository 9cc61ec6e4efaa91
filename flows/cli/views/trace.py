"""What `lmcore trace` prints."""

from typing import Any

from flows.cli.views.common import place
from lmcore.base.terminal import one_line


def describe_trace(found: dict[str, Any]) -> str:
    loss = "not logged" if found["loss"] is None else f"loss {found['loss']:.4f}"
    lines = [f"Step {found['step']:,} of run {found['run']} ({loss})"]
    for document in found["documents"]:
        within = f", from its line {document['line_within']:,}" if document["line_within"] > 1 else ""
        what = f"{place(document)}{within}, {document['tokens']:,} tokens"
        lines.append(f"  {document['sequence']:>3}  {what}: {one_line(document['text'][:60])}")
    return "\n".join(lines)
