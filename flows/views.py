"""What the commands that look at things print."""

from typing import Any

from flows.summary import counted, describe_documents, describe_vision, describe_vocabulary, short_path
from lmcore.terminal import one_line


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


def place(row: dict[str, Any]) -> str:
    return one_line(f"{row['source']}: {row['path']}, line {row['line']}")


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


def describe_trace(found: dict[str, Any]) -> str:
    loss = "not logged" if found["loss"] is None else f"loss {found['loss']:.4f}"
    lines = [f"Step {found['step']:,} of run {found['run']} ({loss})"]
    for document in found["documents"]:
        within = f", from its line {document['line_within']:,}" if document["line_within"] > 1 else ""
        what = f"{place(document)}{within}, {document['tokens']:,} tokens"
        lines.append(f"  {document['sequence']:>3}  {what}: {one_line(document['text'][:60])}")
    return "\n".join(lines)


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


def describe_garbage(found: dict[str, Any]) -> str:
    verb = "Would remove" if found["dry_run"] else "Removed"
    return "\n".join(
        [
            f"{verb} {counted(len(found['versions']), 'version')} and {counted(found['files'], 'file')}, "
            f"{size(found['bytes'])}.",
            *(f"  {verb.lower()} {version}" for version in found["versions"]),
            *(f"  kept {version}: {why}" for version, why in found["kept"].items()),
        ]
    )


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
