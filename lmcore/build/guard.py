"""Holding back a version that has lost many documents, as when a disk was not mounted."""

from lmcore.dataset.manifest import Manifest
from lmcore.errors import LmcoreError


class HeldBackError(LmcoreError):
    """The work is cached, but nothing was published."""


def check_loss(before: Manifest, now: Manifest, max_loss: float) -> None:
    def kept(manifest: Manifest) -> dict[str, int]:
        vision = {"vision samples": manifest.vision.kept} if manifest.vision else {}
        return {name: source.kept for name, source in manifest.sources.items()} | vision

    # By source, so that growth in one cannot hide that another is gone.
    old, new = kept(before), kept(now)
    lost = {name: count - new.get(name, 0) for name, count in old.items() if count > new.get(name, 0)}
    if sum(lost.values()) > max_loss * sum(old.values()):
        where = "; ".join(f"{name}: {old[name]:,} to {new.get(name, 0):,}" for name in lost)
        raise HeldBackError(
            f"The new version has lost {sum(lost.values()) / sum(old.values()):.0%} of the last one's documents "
            f"({where}), more than schedule.max_loss, so it was not published or trained on. If that is right, "
            "run `lmcore prepare` on the recipe by hand, or start a run in the dashboard with accept_loss on."
        )
