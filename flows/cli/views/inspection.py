"""What `lmcore inspect` prints."""

from typing import Any

from flows.cli.views.common import counted, place, short_path
from flows.cli.views.run import describe_documents, describe_vision, describe_vocabulary
from lmcore.base.terminal import one_line


def describe_inspection(found: dict[str, Any]) -> str:
    if dataset := found["dataset"]:
        lines = [
            f"Dataset {dataset['id']}",
            f"  vocabulary size {describe_vocabulary(dataset)}",
            f"  end-of-text id {dataset['end_of_text']}, {one_line(dataset['end_of_text_token'])}",
            "\nSources",
        ]
        for name, source in dataset["sources"].items():
            tokens = source["tokens"]
            lines.append(
                f"  {one_line(name)}: {describe_documents(source)}; "
                f"{tokens['train']:,} train and {tokens['validation']:,} validation tokens"
            )
        if dataset["vision"]["samples"]:
            lines.append(f"  vision: {describe_vision(dataset['vision'])}")
    else:
        lines = ["Not prepared yet, so this comes straight from the files.", "\nSources"]
        for name, source in found["sources"].items():
            passed = f", {len(source['passed_over']):,} passed over" if source["passed_over"] else ""
            lines.append(
                f"  {one_line(name)}: {source['bytes']:,} bytes in {counted(source['files'], 'file')}{passed}"
            )
        lines += ["\nVision samples show after `lmcore prepare`."] * ("vision" in found["sources"])
    lines += ["\nDocuments"] * bool(found["documents"])
    for document in found["documents"]:
        size = f" ({document['tokens']:,} tokens)" if "tokens" in document else ""
        lines += [f"  {place(document)}{size}", f"    {one_line(document['text'])}"]
    for number, window in enumerate(found["windows"], 1):
        lines.append(f"\nWindow {number}")
        for side, part in window.items():
            lines += [f"  {side:<7}{part['ids']}", f"  {'':<7}{one_line(part['text'])}"]
    for number, sample in enumerate(found.get("samples", []), 1):
        lines.append(f"\nVision sample {number}, {place(sample)} ({sample['tokens']:,} tokens)")
        lines += [
            f"  input  {one_line(sample['text'])}",
            f"  answer {one_line(sample['answer']) or '(none)'}",
        ]
    if found.get("contact_sheet"):
        lines.append(f"\nWhat the model sees: {short_path(found['contact_sheet'])}")
    return "\n".join(lines)


def describe_dropped(found: dict[str, Any]) -> str:
    lines = [f"{count:,} dropped as {one_line(reason)}" for reason, count in found["dropped"].items()]
    for example in found["examples"]:
        lines += ["", f"{place(example)} ({one_line(example['reason'])})", f"    {one_line(example['text'])}"]
        if kept := example.get("kept"):
            lines += [f"  the copy that stayed: {place(kept)}", f"    {one_line(kept['text'])}"]
    return "\n".join(lines)
