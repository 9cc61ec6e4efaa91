"""The few lines that end `prepare`, `train` and `run`."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator

from flows.cli.views.common import short_path
from flows.cli.views.scores import before_and_after, promote_command
from lmcore.base.errors import quoted_names
from lmcore.base.terminal import one_line
from lmcore.commands.results import Result
from lmcore.dataset.manifest import Health, SourceEntry
from lmcore.dataset.summary import DatasetSummary, DocumentCounts, VisionSummary
from lmcore.preparation.publishing import Published
from lmcore.report.words import counted, drop_reason, share
from lmcore.runs.results import TrainingResult
from lmcore.sources.kinds import is_container
from lmcore.storage import layout

MAX_NAMES = 8
Row = tuple[str, str]


def describe_result(result: Result) -> str:
    lines = []
    if vocabulary := result.vocabulary:
        lines.append(f"Vocabulary of {vocabulary.vocab_size:,} tokens in {short_path(vocabulary.path)}")
    if isinstance(dataset := result.dataset, Published):
        state = "" if dataset.changed else " (unchanged)"
        lines += [
            f"Dataset {dataset.id} in {short_path(dataset.path)}{state}",
            *_table(_dataset_rows(dataset)),
        ]
    if export := result.export:
        counts = f"{export.written:,} of {len(export.files):,} files written"
        lines.append(f"Export as {export.format} in {short_path(export.path)} ({counts})")
    if training := result.training:
        state = " (already finished)" if training.already_finished else ""
        state += f" (resumed from step {training.resumed_from:,})" if training.resumed_from else ""
        lines += [
            f"Run {one_line(training.name or training.id)} in {short_path(training.path)}{state}",
            *_table(_training_rows(training)),
            *(before_and_after(training.evaluation) if training.evaluation else ()),
            *_decision(training),
        ]
    if isinstance(dataset, Published):
        lines.append(f"Report in {short_path(os.path.dirname(dataset.path))}/{layout.REPORT}")
    return "\n".join(lines)


def describe_documents(counts: DocumentCounts | SourceEntry) -> str:
    text = f"{counts.read:,} read, {counts.kept:,} kept"
    if counts.rewritten:
        text += f" ({counts.rewritten:,} rewritten)"
    if counts.cut:
        text += f" ({counts.cut:,} ended early to fit max_length)"
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in counts.dropped.items() if count)
    return f"{text}; dropped {dropped}" if dropped else text


def describe_vision(vision: VisionSummary) -> str:
    return (
        f"{describe_documents(vision)}; {vision.train:,} train and {vision.validation:,} validation samples"
    )


def describe_vocabulary(dataset: DatasetSummary) -> str:
    def describe(health: Health) -> str:
        return f"{health.bytes_per_token:.2f} bytes a token, {health.byte_fallback_share:.2%} byte fallback"

    now, at_first = dataset.vocabulary.now, dataset.vocabulary.at_first
    text = f"{dataset.vocab_size:,} ({dataset.vocabulary.type})"
    if now:
        text += f", {describe(now)}"
    if now and at_first and describe(at_first) != describe(now):
        text += f" (at first {describe(at_first)})"
    return text


def _table(rows: Iterator[Row]) -> list[str]:
    return [f"  {name:<12}{one_line(text)}" for name, text in rows]


def _dataset_rows(dataset: Published) -> Iterator[Row]:
    vision = dataset.vision if isinstance(dataset.vision, VisionSummary) else None
    if dataset.rejected:
        undo = promote_command(os.path.dirname(dataset.path), dataset.rejected)
        yield (
            "held back",
            f"the sources give {dataset.rejected}, which was rolled back. To publish it: {undo}",
        )
    if dataset.sources:
        yield "documents", describe_documents(dataset.documents)
        yield "tokens", f"{dataset.tokens['train']:,} train, {dataset.tokens['validation']:,} validation"
    if chat := dataset.chat:
        samples = f"{chat.train:,} train and {chat.validation:,} validation samples"
        yield "chat", f"{samples}; {chat.answer_tokens:,} tokens of answers to train on"
    if pairs := dataset.pairs:
        yield "pairs", f"{pairs['train']:,} train, {pairs['validation']:,} validation"
    if vision:
        yield "vision", describe_vision(vision)
    if masked := Counter(dataset.documents.masked) + Counter(vision.masked if vision else {}):
        counts = ", ".join(f"{count:,} {kind}" for kind, count in masked.most_common())
        yield "masked", f"{counts}; see {short_path(dataset.path)}/{layout.MASKS}"
    if languages := dataset.documents.languages:
        shares = [f"{code} {share(count, sum(languages.values()))}" for code, count in languages.items()]
        yield "languages", f"{_first_few(shares)}, of those read"
    yield "vocabulary", describe_vocabulary(dataset)
    yield "files", f"{dataset.files.processed:,} processed, {dataset.files.reused:,} reused"
    sources: dict[str, SourceEntry | VisionSummary] = dict(dataset.sources)
    if vision:
        sources["vision"] = vision
    for name, source in sources.items():
        if not source.kept:
            yield "emptied", f"{name}: {describe_documents(source)}"
        for why, count in source.unchecked.items():
            yield "unchecked", f"{count:,} of {name} by {why}"
    if short := dataset.short_evaluation_items:
        yield "unchecked", f"{counted(short, 'evaluation item')} too short to match"
    for field, names in dataset.missing_fields.items():
        yield "no field", f"{field!r} in {quoted_names(names, 3)}"
    if dataset.nothing_removed_because:
        yield "old files", f"none was removed. {dataset.nothing_removed_because}"
    if dataset.unused_columns:
        key = "the source's `columns`" if dataset.pairs else "vision.columns"
        yield "not used", f"the columns {quoted_names(dataset.unused_columns, MAX_NAMES)}; see {key}"
    for reason, files in _grouped((one.reason, one.path) for one in dataset.unread):
        yield "no text", f"{_first_few(files)}: {drop_reason(reason)}"
    for why, paths in _grouped((why, path) for path, why in dataset.passed_over_because.items()):
        yield "passed over", f"{_first_few(list(dict.fromkeys(map(_short_name, paths))))}: {why}"
    if any(source.dropped.get("bad_record") for source in sources.values()):
        yield "set aside", f"see {short_path(dataset.path)}/{layout.BAD_RECORDS}"


def _grouped(pairs: Iterable[tuple[str, str]]) -> Iterable[tuple[str, list[str]]]:
    groups: dict[str, list[str]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups.items()


def _short_name(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{os.path.basename(folder)}/{name}" if is_container(folder) else name


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMES:,} more (see --json)" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more


def _training_rows(training: TrainingResult) -> Iterator[Row]:
    where = f" in {short_path(training.model)}" if training.model else "; its weights were removed"
    yield "model", f"{training.parameters:,} parameters{where}"
    if training.started_from:
        yield "began with", f"the model of run {training.started_from}"
    yield "steps", f"{training.steps:,}, peak learning rate {training.peak_lr:.3g}"
    if training.utilization:
        yield "GPUs", f"{training.utilization:.0%} of their peak speed"
    validation = "no" if training.validation_loss is None else f"{training.validation_loss:.4f}"
    yield "loss", f"{training.loss:.4f} train, {validation} validation"
    if training.best_step not in (None, training.steps):
        yield "best", f"{training.best_validation_loss:.4f} at step {training.best_step:,}"


def _decision(training: TrainingResult) -> Iterator[str]:
    if training.promoted:
        yield one_line(f"{'Promoted' if training.decided else 'It is the model'}. {training.reason}")
        return
    yield one_line(f"{'Not promoted' if training.decided else 'It is not the model'}. {training.reason}")
    stays = f"The model is still run {training.current}." if training.current else "There is no model yet."
    output = os.path.dirname(os.path.dirname(training.path))
    anyway = f" To use this one anyway: {promote_command(output, training.id)}" if training.overrule else ""
    yield f"  {stays}{anyway}"
