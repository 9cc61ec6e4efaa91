"""Holding back a version in which a source has lost much of its text, as when a disk was not mounted."""

from collections.abc import Iterator

from lmcore.base.errors import LmcoreError
from lmcore.dataset.manifest import Manifest
from lmcore.dataset.versions import current_id, intact_manifest
from lmcore.preparation.build import Build
from lmcore.preparation.changes import Change
from lmcore.runs import promotions
from lmcore.runs.run import all_runs
from lmcore.storage import layout
from lmcore.storage.store import Store, Stored

MAX_LISTED = 6
WAY_OUT = (
    "It was not published or trained on. If it is right, accept it in the monitor, "
    "or run `lmcore prepare` on the recipe by hand."
)

Amounts = dict[str, dict[str, int]]  # source: unit: how many


class Held(Stored):
    """A version that was held back."""

    after: str | None  # the version that stayed current
    amounts: Amounts
    reason: str
    changes: list[Change]  # that may have caused the loss


class HeldBackError(LmcoreError):
    """The work is cached, but nothing was published."""

    held: Held | None = None


def guard(build: Build, now: Manifest, changes: list[Change], max_loss: float) -> None:
    """Raise HeldBackError if a source has lost too much, against each size that counts as right."""
    current, amounts = current_id(build.store), _amounts(now)
    reason = "The last version's manifest is damaged, so a loss of documents would not show."
    if build.previous:
        if not (losses := _losses(_amounts(build.previous), amounts, max_loss)):
            return
        reason = (
            f"In the new version, {'; '.join(losses[:MAX_LISTED])}, which is more than schedule.max_loss."
        )
    if any(not _losses(right, amounts, max_loss) for right in _other_right_sizes(build.store, current)):
        return
    error = HeldBackError(f"{reason} {WAY_OUT}")
    causes = [change for change in changes if change.change not in ("new", "renamed")]
    error.held = Held(after=current, amounts=amounts, reason=reason, changes=causes[: MAX_LISTED + 1])
    raise error


def accept(store: Store, held: Held) -> None:
    """Agree to a loss. Until another version is published, runs are measured against what was left then."""
    store.save_record(layout.ACCEPTED, held, scratch=layout.LOCKS)


def _other_right_sizes(store: Store, current: str | None) -> Iterator[Amounts]:
    if (accepted := store.load_record(layout.ACCEPTED, Held)) and accepted.after == current:
        yield accepted.amounts
    # Taking out again what made a bad night is no loss.
    if current and (good := _last_good_version(store, current)):
        yield _amounts(good)


def _last_good_version(store: Store, current: str) -> Manifest | None:
    """Return the model's version, if a run on the current one was compared with that model and refused."""
    model = promotions.current(store)
    verdicts = [run.record.verdict for run in all_runs(store) if run.record.dataset == current]
    if model and any(verdict and verdict.comparisons and not verdict.promoted for verdict in verdicts):
        return intact_manifest(store, layout.version(model.run.record.dataset))
    return None


def _losses(old: Amounts, new: Amounts, max_loss: float) -> list[str]:
    return [
        f"{source} has lost {1 - left / amount:.0%} of its {unit} ({amount:,} to {left:,})"
        for source, amounts in old.items()
        for unit, amount in amounts.items()
        if (left := new.get(source, {}).get(unit, 0)) < amount and (amount - left) / amount > max_loss
    ]


def _amounts(manifest: Manifest) -> Amounts:
    """Return each source's size. A file that an error page replaced is still a document, so bytes count too."""
    amounts = {}
    for name, entry, _ in manifest.by_source():
        if name in manifest.sources:
            text_bytes = sum(file.text_bytes for file in manifest.token_files(source=name))
            text_bytes += sum(file.answer_bytes for file in manifest.chat_files(source=name))
            text_bytes += sum(file.text_bytes for file in manifest.pair_files(source=name))
            amounts[name] = {"documents": entry.kept, "bytes": text_bytes}
        else:
            amounts[name] = {"samples": entry.kept}
    return amounts
