"""What `lmcore inspect` prints."""

from collections.abc import Iterator

from flows.cli.views.common import short_path
from flows.cli.views.run import describe_documents, describe_vision, describe_vocabulary
from lmcore.base.terminal import one_line
from lmcore.commands.inspection import DroppedInspection, InspectedDataset, Inspection
from lmcore.dataset.summary import VisionSummary
from lmcore.report.words import counted


def describe_inspection(inspection: Inspection) -> str:
    lines = list(_dataset(inspection.dataset) if inspection.dataset else _files(inspection))
    if inspection.documents:
        lines.append("\nDocuments")
    for document in inspection.documents:
        size = f" ({document.tokens:,} tokens)" if document.tokens else ""
        lines += [f"  {one_line(document.origin)}{size}", f"    {one_line(document.text)}"]
    for number, window in enumerate(inspection.windows, 1):
        lines.append(f"\nWindow {number}")
        for side, tokens in window.items():
            lines += [f"  {side:<7}{tokens.ids}", f"  {'':<7}{one_line(tokens.text)}"]
    for number, chat in enumerate(inspection.chats, 1):
        lines.append(f"\nChat sample {number}, {one_line(chat.origin)} ({chat.tokens:,} tokens)")
        lines += [
            f"  {'trained' if piece.trained else 'context'}  {one_line(piece.text)}" for piece in chat.pieces
        ]
    for number, sample in enumerate(inspection.samples, 1):
        lines.append(f"\nVision sample {number}, {one_line(sample.origin)} ({sample.tokens:,} tokens)")
        lines += [f"  input  {one_line(sample.text)}", f"  answer {one_line(sample.answer) or '(none)'}"]
    if inspection.contact_sheet:
        lines.append(f"\nWhat the model sees: {short_path(inspection.contact_sheet)}")
    return "\n".join(lines)


def _dataset(dataset: InspectedDataset) -> Iterator[str]:
    yield f"Dataset {dataset.id}"
    yield f"  vocabulary size {describe_vocabulary(dataset)}"
    yield f"  end-of-text id {dataset.end_of_text}, {one_line(dataset.end_of_text_token)}"
    yield "\nSources"
    for name, source in dataset.sources.items():
        tokens = f"{source.tokens['train']:,} train and {source.tokens['validation']:,} validation tokens"
        yield f"  {one_line(name)}: {describe_documents(source)}; {tokens}"
    if isinstance(dataset.vision, VisionSummary):
        yield f"  vision: {describe_vision(dataset.vision)}"


def _files(inspection: Inspection) -> Iterator[str]:
    yield "Not prepared yet, so this comes straight from the files.\n\nSources"
    for name, source in inspection.sources.items():
        passed_over = f", {len(source.passed_over):,} passed over" if source.passed_over else ""
        yield f"  {one_line(name)}: {source.bytes:,} bytes in {counted(source.files, 'file')}{passed_over}"
    if "vision" in inspection.sources:
        yield "\nVision samples show after `lmcore prepare`."


def describe_dropped(inspection: DroppedInspection) -> str:
    lines = [f"{count:,} dropped as {one_line(reason)}" for reason, count in inspection.dropped.items()]
    for example in inspection.examples:
        lines += ["", one_line(f"{example.origin} ({example.reason})"), f"    {one_line(example.text)}"]
        if kept := example.kept:
            lines += [f"  the copy that stayed: {one_line(kept.origin)}", f"    {one_line(kept.text)}"]
    return "\n".join(lines)
