"""From losses to scores, and how far two models' scores could differ by chance."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from lmcore.base.hashing import digest
from lmcore.evaluation.entries import Entry, Loss, Losses, Sets, all_entries
from lmcore.runs.records import RECALL_AT, Comparison, Scored, Scores, SetScore

ENOUGH_ITEMS = 20  # to treat each as one observation. With fewer, each stretch of a text is one
# The 99th percentile of Student's t, by its degrees of freedom. Between two entries, the larger value serves.
T_99 = {1: 31.82, 2: 6.96, 3: 4.54, 4: 3.75, 5: 3.36, 7: 3.0, 10: 2.76, 15: 2.6, 20: 2.53, 30: 2.46, 60: 2.39}
LEARNABLE = 0.9  # of the nats that the frequencies of a text's characters alone would need


def bits_per_byte(losses: Sequence[Loss]) -> float:
    return sum(sum(loss.nats) for loss in losses) / math.log(2) / sum(loss.bytes for loss in losses)


def overall_score(losses: Sequence[Loss]) -> Scored:
    """Return the NDCG@10 of searches, or the bits per byte of any other entries."""
    if not losses:
        return Scored()
    if losses[0].ranks:
        return Scored(ndcg_at_10=float(_ndcgs(losses).mean()))
    return Scored(bits_per_byte=bits_per_byte(losses))


def score_sets(validation: Sets, fixed: Sets, losses: Losses, left_out: int = 0) -> Scores:
    def known(entries: Sequence[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry.key in losses]

    overall = known(all_entries(validation)) or known(all_entries(fixed))
    return Scores(
        **overall_score([losses[entry.key] for entry in overall]).score_fields,
        held_out=digest(sorted(entry.key for entry in overall))[:12],
        sets={
            name: _score_set([losses[entry.key] for entry in known(entries)])
            for name, entries in {**validation, **fixed}.items()
            if known(entries)
        },
        left_out=left_out,
    )


def compare(
    name: str, against: str, entries: Sequence[Entry], candidate: Losses, other: Losses
) -> Comparison | None:
    """Compare two models item by item, on the entries that both were scored on. Return None if there are none."""
    keys = [entry.key for entry in entries if entry.key in candidate and entry.key in other]
    if not keys:
        return None
    ours, theirs = [candidate[key] for key in keys], [other[key] for key in keys]
    if is_ndcg := bool(ours[0].ranks):
        base = np.ones(len(keys))  # a share of the other's score would be huge against an untrained model
        change, error = _ratio(_ndcgs(theirs) - _ndcgs(ours), base)
    else:
        base = np.maximum(_observations(theirs)[0], 1e-9)
        change, error = _ratio(_observations(ours)[0] - base, base)
    t = T_99[max(freedom for freedom in T_99 if freedom < len(base))] if error is not None else 0
    return Comparison(
        set=name,
        against=against,
        items=len(keys),
        other=overall_score(theirs).score or 0,
        candidate=overall_score(ours).score or 0,
        is_ndcg=is_ndcg,
        change=change,
        noise=None if error is None else t * error,
    )


def learnable(entries: Sequence[Entry], *models: Losses) -> list[Entry]:
    """Leave out the texts that no model predicts much better than the frequencies of their characters do.

    A model that has trained on random characters gains much on more of them, and is no better for it.
    """
    counts = Counter("".join(entry.item for entry in entries if isinstance(entry.item, str)))
    nats_of = {character: math.log(counts.total() / count) for character, count in counts.items()}

    def is_learnable(entry: Entry) -> bool:
        if not isinstance(entry.item, str):
            return True
        own, length = Counter(entry.item), len(entry.item)
        by_all = sum(nats_of[character] * count for character, count in own.items())
        # A text may have an alphabet of its own. Each character's first use is then what tells it.
        by_own = sum(
            nats_of[character] + (count - 1) * math.log(length / count) for character, count in own.items()
        )
        return min(sum(losses[entry.key].nats) for losses in models) < LEARNABLE * min(by_all, by_own)

    return list(filter(is_learnable, entries))


def _score_set(losses: Sequence[Loss]) -> SetScore:
    if losses[0].ranks:
        return _score_searches(losses)
    nats, sizes = _observations(losses)
    bits, error = _ratio(nats / math.log(2), sizes)
    accuracy, accuracy_error = _mean([loss.correct for loss in losses])
    accuracy_norm, norm_error = _mean([loss.correct_norm for loss in losses])
    return SetScore(
        items=len(losses),
        bytes=sum(loss.bytes for loss in losses),
        bits_per_byte=bits,
        standard_error=error,
        accuracy=accuracy,
        accuracy_standard_error=accuracy_error,
        accuracy_norm=accuracy_norm,
        accuracy_norm_standard_error=norm_error,
    )


def _score_searches(losses: Sequence[Loss]) -> SetScore:
    searches = [loss.ranks for loss in losses if loss.ranks]
    ndcg, error = _ratio(_ndcgs(losses), np.ones(len(losses)))
    return SetScore(
        items=len(losses),
        bytes=sum(loss.bytes for loss in losses),
        ndcg_at_10=ndcg,
        standard_error=error,
        recall_at={
            k: float(np.mean([np.mean(np.array(one.of_relevant) <= k) for one in searches]))
            for k in RECALL_AT
        },
        documents=searches[0].documents,
    )


def _ndcgs(losses: Sequence[Loss]) -> np.ndarray:
    """Return each search's discounted gain in the first ten places, as a share of the best that it could be."""

    def gain(ranks: Iterable[int]) -> float:
        return sum(1 / math.log2(rank + 1) for rank in ranks if rank <= 10)

    searches = [loss.ranks.of_relevant for loss in losses if loss.ranks]
    return np.array([gain(ranks) / gain(range(1, len(ranks) + 1)) for ranks in searches])


def _observations(losses: Sequence[Loss]) -> tuple[np.ndarray, np.ndarray]:
    """Return the nats and the bytes of each observation."""
    if len(losses) >= ENOUGH_ITEMS:
        return np.array([sum(loss.nats) for loss in losses]), np.array([loss.bytes for loss in losses])
    sizes = [loss.bytes / len(loss.nats) for loss in losses for _ in loss.nats]
    return np.concatenate([loss.nats for loss in losses]), np.array(sizes)


def _ratio(above: np.ndarray, below: np.ndarray) -> tuple[float, float | None]:
    """Return the ratio of two sums over the same observations, and its standard error."""
    ratio, count = float(above.sum() / below.sum()), len(above)
    if count < 2:
        return ratio, None
    return ratio, math.sqrt(((above - ratio * below) ** 2).sum() * count / (count - 1)) / float(below.sum())


def _mean(flags: Sequence[bool | None]) -> tuple[float | None, float | None]:
    values = np.array([flag for flag in flags if flag is not None], float)
    return _ratio(values, np.ones_like(values)) if len(values) else (None, None)
