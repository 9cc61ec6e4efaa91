"""Scores, and the rule for promotion on simulated losses."""

import math

import numpy as np
import pytest

from lmcore.evaluation.entries import Entry, Loss, entry_for
from lmcore.evaluation.judging import decide
from lmcore.evaluation.statistics import compare, learnable, score_sets

from support import PROSE


def simulate(rng, name, count, change, spread, size=100):
    """Compare two models on documents that differ widely, where one is worse by `change`, give or take `spread`."""
    entries = [Entry(str(n), "", size) for n in range(count)]
    stretches = -(-size // 128)
    base = rng.uniform(50, 400, (count, stretches))
    worse = base * (1 + change + spread * rng.standard_normal(base.shape))
    ours, theirs = (
        {e.key: Loss(size, list(n)) for e, n in zip(entries, nats, strict=True)} for nats in (worse, base)
    )
    return compare(name, "earlier", entries, ours, theirs)


def share_refused(count, change, spread, size=100):
    rng = np.random.default_rng(0)
    better = simulate(rng, "overall", 200, -0.01, 0.01)
    verdicts = [
        decide(better, [simulate(rng, "small", count, change, spread, size)], 0.02) for _ in range(400)
    ]
    return np.mean([not verdict.is_fit for verdict in verdicts])


@pytest.mark.parametrize("count", [1, 2, 3, 10, 50])
def test_a_small_noisy_set_raises_few_false_alarms(count):
    assert share_refused(count, 0, 0.1) <= 0.03


def test_a_real_regression_is_found_and_one_within_the_limit_is_allowed():
    assert share_refused(60, 0.03, 0.02) > 0.99
    assert share_refused(1, 0.03, 0.01, size=4000) > 0.99  # one long text, as a tail split gives
    assert share_refused(500, 0.015, 0.02) == 0


def test_overall_any_loss_beyond_noise_is_refused_and_so_is_a_wreck_on_one_line_of_text():
    rng = np.random.default_rng(0)
    assert not decide(simulate(rng, "overall", 2000, 0.005, 0.02), [], 0.02).is_fit
    assert decide(simulate(rng, "overall", 30, 0.001, 0.05), [], 0.02).is_fit
    assert decide(simulate(rng, "overall", 1, 9, 0), [], 0.02).reason.startswith(
        "It is 900% worse than run earlier"
    )


def test_accuracy_and_bits_per_byte_have_their_standard_errors():
    entries = [Entry(str(n), "", 2) for n in range(4)]
    losses = {str(n): Loss(2, [math.log(2) * bits], n < 3, n < 1) for n, bits in enumerate([2, 4, 6, 8])}
    score = score_sets({}, {"quiz": entries}, losses).sets["quiz"]
    assert (score.bits_per_byte, score.standard_error) == pytest.approx(
        (2.5, np.std([1, 2, 3, 4], ddof=1) / 2)
    )
    assert (score.accuracy, score.accuracy_norm, score.accuracy_standard_error) == pytest.approx(
        (0.75, 0.25, 0.25)
    )


def test_random_characters_are_not_learnable_and_prose_is():
    random = "".join(map(chr, np.random.default_rng(0).integers(33, 127, 300)))
    prose, noise = entries = [entry_for(PROSE), entry_for(random)]
    losses = {prose.key: Loss(0, [2.2 * len(PROSE)]), noise.key: Loss(0, [math.log(94) * 300])}
    assert learnable(entries, losses) == [prose]
