"""The few lines that end a run."""

import os
from typing import Any

from flows.cli.views.common import counted, short_path
from lmcore.base.errors import quoted_names
from lmcore.base.terminal import one_line


def describe_result(result: dict[str, Any]) -> str:
    lines = []
    if vocabulary := result.get("vocabulary"):
        lines.append(f"Vocabulary of {vocabulary['vocab_size']:,} tokens in {short_path(vocabulary['path'])}")
    if (dataset := result.get("dataset")) and "path" in dataset:
        lines += _dataset(dataset)
    if export := result.get("export"):
        counts = f"{export['written']:,} of {len(export['files']):,} files written"
        lines.append(f"Export as {export['format']} in {short_path(export['path'])} ({counts})")
    if training := result.get("training"):
        lines += _training(training)
    if lines and (path := (result.get("dataset") or {}).get("path")):
        lines.append(f"Report in {short_path(os.path.dirname(path))}/report.html")
    return "\n".join(lines)


def describe_documents(documents: dict[str, Any]) -> str:
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in documents["dropped"].items() if count)
    rewritten = f" ({documents['rewritten']:,} rewritten)" if documents.get("rewritten") else ""
    return f"{documents['read']:,} read, {documents['kept']:,} kept{rewritten}" + (
        f"; dropped {dropped}" if dropped else ""
    )


def describe_vision(vision: dict[str, Any]) -> str:
    return f"{describe_documents(vision)}; {vision['train']:,} train and {vision['validation']:,} validation samples"


def _row(name: str, text: str) -> str:
    return f"  {name:<12}{text}"


def _dataset(dataset: dict[str, Any]) -> list[str]:
    tokens, files = dataset["tokens"], dataset["files"]
    lines = [
        f"Dataset {dataset['id']} in {short_path(dataset['path'])}{'' if dataset['changed'] else ' (unchanged)'}",
        *[_row("documents", describe_documents(dataset["documents"]))] * bool(dataset["sources"]),
        *[_row("tokens", f"{tokens['train']:,} train, {tokens['validation']:,} validation")]
        * bool(dataset["sources"]),
        *([_row("vision", describe_vision(dataset["vision"]))] if dataset["vision"]["samples"] else []),
        _row("vocabulary", describe_vocabulary(dataset)),
        _row("files", f"{files['processed']:,} processed, {files['reused']:,} reused"),
    ]
    for name, source in dataset["sources"].items():
        lines += [_row("emptied", one_line(f"{name}: {describe_documents(source)}"))] * (not source["kept"])
        lines += [
            _row("unchecked", one_line(f"{count:,} of {name} by {why}"))
            for why, count in source["unchecked"].items()
        ]
    if short := dataset["short_evaluation_items"]:
        lines.append(_row("unchecked", f"{counted(short, 'evaluation item')} too short to match"))
    for field, names in dataset["missing_fields"].items():
        lines.append(_row("no field", one_line(f"{field!r} in {quoted_names(names, 3)}")))
    if why := dataset["nothing_removed_because"]:
        lines.append(_row("old files", f"none was removed. {why}"))
    if unused := dataset["unused_columns"]:
        lines.append(_row("not used", f"the columns {quoted_names(unused, 8)}; see vision.columns"))
    if passed := dataset["passed_over"]:
        more = f" and {len(passed) - 8:,} more (see --json)" if len(passed) > 8 else ""
        lines.append(_row("passed over", ", ".join(one_line(os.path.basename(p)) for p in passed[:8]) + more))
    if any(dataset[part].get("dropped", {}).get("bad_record") for part in ("documents", "vision")):
        lines.append(_row("set aside", f"see {short_path(dataset['path'])}/bad_records.jsonl"))
    return lines


def describe_vocabulary(dataset: dict[str, Any]) -> str:
    size, vocabulary = dataset["vocab_size"], dataset["vocabulary"]

    def health(figures: dict[str, float]) -> str:
        return f"{figures['bytes_per_token']:.2f} bytes a token, {figures['byte_fallback_share']:.2%} byte fallback"

    now, at_first = vocabulary["now"], vocabulary["at_first"]
    text = f"{size:,} ({vocabulary['type']})" + (f", {health(now)}" if now else "")
    return text + (
        f" (at first {health(at_first)})" if now and at_first and health(at_first) != health(now) else ""
    )


def _training(training: dict[str, Any]) -> list[str]:
    validation = training["validation_loss"]
    state = " (already finished)" if training["already_finished"] else ""
    state += f" (resumed from step {training['resumed_from']:,})" if training["resumed_from"] else ""
    best = f"{training['best_validation_loss'] or 0:.4f} at step {training['best_step'] or 0:,}"
    return [
        f"Run {training['id']} in {short_path(training['path'])}{state}",
        _row("model", f"{training['parameters']:,} parameters in {short_path(training['model'])}"),
        *[_row("began with", f"the model of run {training['started_from']}")]
        * bool(training["started_from"]),
        _row("steps", f"{training['steps']:,}, peak learning rate {training['peak_lr']:.3g}"),
        _row(
            "loss",
            f"{training['loss']:.4f} train, {'no' if validation is None else f'{validation:.4f}'} validation",
        ),
        *[_row("best", f"{best}, in {short_path(training['path'])}/best")]
        * (training["best_step"] not in (None, training["steps"])),
    ]
