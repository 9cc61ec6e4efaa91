"""Scores as tables: what `evaluate`, `runs` and `sweep` print, and the end of `train`."""

import json
import shlex
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING

from flows.cli.views.common import columns, short_path
from lmcore.base.terminal import one_line
from lmcore.report.words import counted
from lmcore.runs.records import BITS_PER_BYTE, NDCG, RECALL_AT, Evaluation, Scored, SetScore

if TYPE_CHECKING:
    from lmcore.commands.evaluate import Evaluated
    from lmcore.commands.runs import Runs
    from lmcore.commands.sweep import Ranking
    from lmcore.commands.switching import Switched


def promote_command(output: str, id: str) -> str:
    return shlex.join(["lmcore", "promote", short_path(output), id])


def before_and_after(evaluation: Evaluation) -> Iterator[str]:
    if not evaluation.after.sets:
        return
    measure = evaluation.after.measure
    yield f"Scores of step {evaluation.step:,}, in {measure.name} ({measure.better})"
    rows = []
    for name, after in evaluation.after.sets.items():
        before = evaluation.before.sets.get(name) if evaluation.before else None
        both = [score for score in (before, after) if score]
        rows.append(
            {
                "set": name,
                "items": f"{after.items:,}",
                "among": f"{after.documents:,}" if after.documents else "",
                "before": f"{before.score:.3f}" if before else "",
                "after": f"{after.score:.3f}",
                "change": _change(before, after) if before else "",
                "accuracy": " to ".join(
                    f"{score.accuracy:.1%}" for score in both if score.accuracy is not None
                ),
                **{
                    f"recall@{k}": " to ".join(
                        f"{score.recall_at[k]:.1%}" for score in both if score.recall_at
                    )
                    for k in after.recall_at or ()
                },
            }
        )
    yield from columns(rows)
    yield from _left_out(evaluation.after.left_out)


def _change(before: SetScore, after: SetScore) -> str:
    if before.ndcg_at_10 is not None and after.ndcg_at_10 is not None:
        return f"{after.ndcg_at_10 - before.ndcg_at_10:+.3f}"
    return f"{after.score / before.score - 1:+.1%}" if before.score and after.score is not None else ""


def describe_evaluated(result: "Evaluated") -> str:
    subject = f"run {result.run}" if result.run else one_line(result.model)
    better = (
        "A higher NDCG@10 is better" if result.measure.higher_is_better else "Fewer bits per byte are better"
    )
    lines = [f"Scores of {subject}, with standard errors. {better}."]
    lines += columns([{"set": name, **_with_errors(score)} for name, score in result.sets.items()])
    return "\n".join([*lines, *_left_out(result.left_out)])


def describe_runs(result: "Runs", are_named: bool) -> str:
    if not result.runs:
        return "There is no run yet. Train with `lmcore run RECIPE`."
    labels = {run.held_out for run in result.runs if run.held_out}
    rows, earlier = [], None
    for run in result.runs:
        # Over many nights, a setting is worth showing only on the night that changed it.
        shown = {
            key: value
            for key, value in run.differences.items()
            if are_named or earlier is None or earlier.get(key, value) != value
        }
        earlier = run.differences
        rows.append(
            {
                "run": f"{'*' if run.current else ' '} {run.id}",
                "name": run.name or "",
                "started": f"{datetime.fromisoformat(run.created).astimezone():%Y-%m-%d %H:%M}"
                if run.created
                else "",
                "state": run.state,
                "parent": run.parent or "",
                "data": run.dataset[:6],
                **_score_cells(run),
                "text": (run.held_out or "") if len(labels) > 1 else "",
                "settings" if are_named else "changed settings": " ".join(
                    f"{key}={_value(value)}" for key, value in shown.items()
                ),
            }
        )
    lines = [*columns(rows), ""]
    if result.shared_items:
        lines.append(
            f"Best first, on the {counted(result.shared_items, 'held-out item')} that all were scored on."
        )
    elif len(labels) > 1:
        if are_named:
            lines.append("They are not ranked: they share no held-out text, or one is unscored or was freed.")
        lines.append("Scores compare only where `text`, the held-out text, has the same letter.")
        if not are_named:
            lines.append("To rank some runs on the text that they share, name them after the output.")
    explained = result.runs if are_named else result.runs[-1:]
    lines += [f"{run.id}: {one_line(run.reason)}" for run in explained]
    return "\n".join(lines)


def describe_ranking(ranking: "Ranking") -> str:
    rows = []
    for run in ranking.runs:
        behind = "best" if run is ranking.runs[0] else "failed"
        if run is not ranking.runs[0] and run.change is not None:
            behind = f"{run.change:+.1%}" if run.ndcg_at_10 is None else f"{100 * run.change:.1f} points"
        rows.append(
            {
                **run.settings,
                "run": run.id or "",
                **_score_cells(run),
                "behind": behind + (", within noise" if run.within_noise else ""),
                **{
                    f"on {name}": f"{score.score:.3f}"
                    for name, score in run.sets.items()
                    if len(run.sets) > 1
                },
            }
        )
    lines = [f"Best first, on {counted(ranking.items, 'held-out item')} that none trained on", *columns(rows)]
    lines += [one_line(f"{run.name}: {run.error}") for run in ranking.runs if run.error]
    lines.append(f"To make the best the model: {promote_command(ranking.output, ranking.runs[0].id or '')}")
    return "\n".join(lines)


def describe_switch(result: "Switched", output: str) -> str:
    lines = [result.sentence]
    if result.action == "rollback":
        if result.what == "dataset":
            lines.append(f"While the sources give {result.previous}, it is not published again.")
        if result.model_trained_on_previous:
            command = shlex.join(["lmcore", "rollback", short_path(output)])
            lines.append(f"The model trained on it. To return from that too: {command}")
        lines.append(f"To undo this: {promote_command(output, result.previous or '')}")
    return "\n".join(lines)


def _with_errors(score: SetScore) -> dict[str, str]:
    def cell(value: float | None, error: float | None, style: str) -> str:
        return (
            "" if value is None else format(value, style) + ("" if error is None else f" +/- {error:{style}}")
        )

    return {
        "items": f"{score.items:,}",
        "among": f"{score.documents:,}" if score.documents else "",
        **_score_cells(score, cell(score.score, score.standard_error, ".3f")),
        **{f"recall@{k}": f"{score.recall_at[k]:.1%}" if score.recall_at else "" for k in RECALL_AT},
        "accuracy": cell(score.accuracy, score.accuracy_standard_error, ".1%"),
        "by length": cell(score.accuracy_norm, score.accuracy_norm_standard_error, ".1%"),
    }


def _score_cells(scored: Scored, text: str | None = None) -> dict[str, str]:
    """Return a cell for each measure, of which a table shows only the columns that hold something."""
    text = text or ("" if scored.score is None else f"{scored.score:.3f}")
    return {measure.short: text if measure == scored.measure else "" for measure in (BITS_PER_BYTE, NDCG)}


def _left_out(count: int) -> Iterator[str]:
    if count:
        yield f"  Left out: {counted(count, 'held-out document')} that this run or an earlier one trained on."


def _value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
