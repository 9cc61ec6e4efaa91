"""Holding back a version that has lost many documents, as when a disk was not mounted."""

from lmcore.base.errors import LmcoreError
from lmcore.dataset.manifest import Manifest, SourceEntry

WAY_OUT = (
    "It was not published or trained on. If it is right, run `lmcore prepare` on the recipe by hand, "
    "or start a run in the dashboard with accept_loss on."
)


class HeldBackError(LmcoreError):
    """The work is cached, but nothing was published."""


def check_loss(before: Manifest | None, now: Manifest, max_loss: float) -> None:
    if before is None:
        raise HeldBackError(
            f"The last version's manifest is damaged, so a loss of documents would not show. {WAY_OUT}"
        )

    def entries(manifest: Manifest) -> dict[str, SourceEntry]:
        return manifest.sources | ({"vision samples": manifest.vision} if manifest.vision else {})

    # By source, so that growth in one cannot hide that another is gone.
    old, new = ({name: entry.kept for name, entry in entries(manifest).items()} for manifest in (before, now))
    lost = {name: count - new.get(name, 0) for name, count in old.items() if count > new.get(name, 0)}
    shares = {"the last one's documents": sum(lost.values()) / sum(old.values())}
    # A weight keeps a source's share of training, however little is left of it.
    for name, entry in entries(now).items():
        if entry.weight and name in lost:
            shares[f"the weighted source {name}"] = lost[name] / old[name]
    for what, share in shares.items():
        if share > max_loss:
            where = "; ".join(f"{name}: {old[name]:,} to {new.get(name, 0):,}" for name in lost)
            raise HeldBackError(
                f"The new version has lost {share:.0%} of {what} ({where}), more than schedule.max_loss. {WAY_OUT}"
            )
