"""Holding back a version in which a source has lost much of its text, as when a disk was not mounted."""

from lmcore.base.errors import LmcoreError
from lmcore.dataset.manifest import Manifest
from lmcore.dataset.versions import intact_manifest
from lmcore.preparation.build import Build
from lmcore.runs import promotions
from lmcore.runs.run import all_runs
from lmcore.storage import layout
from lmcore.storage.store import Store

MAX_LISTED = 6
WAY_OUT = (
    "It was not published or trained on. If it is right, run `lmcore prepare` on the recipe by hand, "
    "or start a run in the dashboard with accept_loss on."
)


class HeldBackError(LmcoreError):
    """The work is cached, but nothing was published."""


def guard(build: Build, now: Manifest, max_loss: float) -> None:
    """Raise HeldBackError if a source has lost too much. Taking out again what made a bad night is no loss."""
    try:
        check_loss(build.previous, now, max_loss)
    except HeldBackError:
        if not (build.previous and (good := _last_good_version(build.store, build.previous.id))):
            raise
        check_loss(good, now, max_loss)


def _last_good_version(store: Store, current: str) -> Manifest | None:
    """Return the model's version, if a run on the current one was compared with that model and refused."""
    model = promotions.current(store)
    verdicts = [run.record.verdict for run in all_runs(store) if run.record.dataset == current]
    if model and any(verdict and verdict.comparisons and not verdict.promoted for verdict in verdicts):
        return intact_manifest(store, layout.version(model.run.record.dataset))
    return None


def check_loss(before: Manifest | None, now: Manifest, max_loss: float) -> None:
    if before is None:
        raise HeldBackError(
            f"The last version's manifest is damaged, so a loss of documents would not show. {WAY_OUT}"
        )

    old, new = _amounts(before), _amounts(now)
    losses = [
        f"{source} has lost {1 - left / amount:.0%} of its {unit} ({amount:,} to {left:,})"
        for (source, unit), amount in old.items()
        if (left := new.get((source, unit), 0)) < amount and (amount - left) / amount > max_loss
    ]
    if losses:
        raise HeldBackError(
            f"In the new version, {'; '.join(losses[:MAX_LISTED])}, which is more than schedule.max_loss. {WAY_OUT}"
        )


def _amounts(manifest: Manifest) -> dict[tuple[str, str], int]:
    """Return each source's size by unit. A file that an error page replaced is still a document, so bytes count too."""
    amounts = {}
    for name, entry, _ in manifest.by_source():
        if name in manifest.sources:
            amounts[name, "documents"] = entry.kept
            amounts[name, "bytes"] = sum(file.text_bytes for file in manifest.token_files(source=name))
        else:
            amounts[name, "samples"] = entry.kept
    return amounts
