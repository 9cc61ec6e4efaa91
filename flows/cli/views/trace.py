"""What `lmcore trace` prints."""

from lmcore.base.terminal import one_line
from lmcore.commands.trace import Trace


def describe_trace(trace: Trace) -> str:
    loss = "not logged" if trace.loss is None else f"loss {trace.loss:.4f}"
    lines = [f"Step {trace.step:,} of run {trace.run} ({loss})"]
    for document in trace.documents:
        within = f", from its line {document.line_within:,}" if document.line_within > 1 else ""
        origin = one_line(f"{document.source}: {document.path}, line {document.line}{within}")
        lines.append(
            f"  {document.sequence:>3}  {origin}, {document.tokens:,} tokens: {one_line(document.text[:60])}"
        )
    return "\n".join(lines)
