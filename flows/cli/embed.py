"""`lmcore embed`: its progress bar, and what it prints."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from flows.cli.views.common import short_path
from lmcore.base.errors import quoted_names
from lmcore.base.terminal import one_line
from lmcore.commands.embed.files import Embedded, Options, embed_files
from lmcore.report.words import counted
from tasks.runtime.progress import Bar, progress_bar

MAX_LISTED = 8


def embed_with_progress(
    model: str, keys: Mapping[str, Any], to: str, options: Options, device: str
) -> Embedded:
    with ExitStack() as stack:
        stack.enter_context(progress_bar("Read the files and load the model"))
        bar: Bar | None = None

        def show(done: int, total: int) -> None:
            nonlocal bar
            if not bar:
                stack.close()
                bar = stack.enter_context(progress_bar("Embed", total))
            bar.advance(
                min(done, bar.total or done) - bar.done,
                f"{done:,} records" if done > (bar.total or 0) else "",
            )

        return embed_files(model, keys, to, options, device, show)


def describe_embedded(result: Embedded) -> str:
    state = " (already finished)" if result.already_finished else ""
    state += f" (resumed after {counted(result.resumed_from, 'record')})" if result.resumed_from else ""
    lines = [
        f"{counted(result.embedded, 'vector')} of {result.dimensions:,} dimensions in {short_path(result.path)}{state}"
    ]
    lines.append(f"  model       {one_line(result.model)}")
    if result.unused_columns:
        lines.append(
            one_line(
                f"  not used    the columns {quoted_names(result.unused_columns, MAX_LISTED)}; see --field"
            )
        )
    if result.cut:
        lines.append(
            f"  cut         {counted(result.cut, 'text')} did not fit the model, and only the start was used"
        )
    if result.dropped:
        lines.append(
            f"  no vector   {', '.join(f'{count:,} {reason}' for reason, count in result.dropped.items())}"
        )
    lines += [f"  set aside   {one_line(error)}" for error in result.bad_records[:MAX_LISTED]]
    passed_over = list(result.passed_over_because.items())
    lines += [f"  passed over {short_path(path)}: {one_line(why)}" for path, why in passed_over[:MAX_LISTED]]
    if len(passed_over) > MAX_LISTED:
        lines.append(f"  passed over {len(passed_over) - MAX_LISTED:,} more (see --json)")
    return "\n".join(lines)
