"""What run.json holds: a run's origin, its outcome, its scores, and the decision on it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import Field

from lmcore.runs.settings import PromoteSettings
from lmcore.storage.store import Stored

# From 2, embeddings may grow, and LoRA carries on with the parent's adapter. From 3, Muon takes experts' weights.
RUN_FORMAT = 3
LAST, BEST = "model", "best"  # a run's folders for the model of its last step, and of its best validated one
RunSettings = dict[str, Any]  # JSON in the shape of a recipe


def _is_none(value: object) -> bool:
    return value is None


class Outcome(Stored):
    """The figures of a finished run."""

    steps: int
    parameters: int
    peak_lr: float
    epochs: dict[str, float]
    loss: float | None
    validation_loss: float | None
    best_step: int | None
    best_validation_loss: float | None
    utilization: float | None = Field(None, exclude_if=_is_none)  # the median step's share of the GPUs' peak


class Measure(NamedTuple):
    """What a score is in."""

    field: str
    name: str
    short: str  # for a column's heading
    higher_is_better: bool

    @property
    def better(self) -> str:
        return f"{'higher' if self.higher_is_better else 'lower'} is better"


BITS_PER_BYTE = Measure("bits_per_byte", "bits per byte", "bits/byte", higher_is_better=False)
NDCG = Measure("ndcg_at_10", "NDCG@10", "NDCG@10", higher_is_better=True)
RECALL_AT = (1, 5, 10)


class Scored(Stored):
    """A record with a score: NDCG@10 on pairs, and otherwise bits per byte."""

    bits_per_byte: float | None = None
    ndcg_at_10: float | None = Field(None, exclude_if=_is_none)

    @property
    def measure(self) -> Measure:
        return BITS_PER_BYTE if self.ndcg_at_10 is None else NDCG

    @property
    def score(self) -> float | None:
        return self.bits_per_byte if self.ndcg_at_10 is None else self.ndcg_at_10

    @property
    def score_fields(self) -> dict[str, Any]:
        """Its score, as the arguments of another such record."""
        return {"bits_per_byte": self.bits_per_byte, "ndcg_at_10": self.ndcg_at_10}

    @property
    def badness(self) -> float:
        """What sorts records with the best first, and the unscored last."""
        if self.score is None:
            return math.inf
        return -self.score if self.measure.higher_is_better else self.score

    def describe(self) -> str:
        return "" if self.score is None else f"{self.score:.3f} {self.measure.name}"


def measure_of(records: Iterable[Scored]) -> Measure:
    """Return the measure of the first record that has a score."""
    return next((record.measure for record in records if record.score is not None), BITS_PER_BYTE)


class SetScore(Scored):
    """A model's score on one set. A standard error is None where the set is too small to tell."""

    items: int
    bytes: int  # of the text, or of the right answers
    standard_error: float | None
    accuracy: float | None = None
    accuracy_standard_error: float | None = None
    accuracy_norm: float | None = None  # with each choice's log-likelihood divided by its length
    accuracy_norm_standard_error: float | None = None
    # For pairs: the share of the positives that are among the nearest k, and how many documents were searched.
    recall_at: dict[int, float] | None = Field(None, exclude_if=_is_none)
    documents: int | None = Field(None, exclude_if=_is_none)


class Scores(Scored):
    """A model's scores. The overall one is on the sources' validation text, or if there is none, on the fixed sets."""

    held_out: str  # a hash of that text. Overall scores compare only if it is equal
    sets: dict[str, SetScore]
    left_out: int = 0  # held-out documents that the model or an ancestor trained on


class Evaluation(Stored):
    folder: str  # of the model that the run offers
    step: int
    before: Scores | None  # of the model that the run started from, unless that was a random one for text
    after: Scores


class Comparison(Stored):
    """Two models on the same items."""

    set: str
    against: str  # a run's id, or "start"
    items: int
    other: float
    candidate: float
    change: float  # as a share of `other`, or for NDCG of a perfect score. Above 0 is worse
    noise: float | None  # how large a change chance could explain; None if there is too little text to tell
    is_ndcg: bool = Field(False, exclude_if=lambda is_ndcg: not is_ndcg)  # and not bits per byte

    @property
    def measure(self) -> Measure:
        return NDCG if self.is_ndcg else BITS_PER_BYTE


class Verdict(Stored):
    promoted: bool
    reason: str  # one sentence
    settings: PromoteSettings
    comparisons: list[Comparison] = Field(default_factory=list)


class RunRecord(Stored):
    id: str
    dataset: str
    settings: RunSettings  # those that shape the model and are not defaults, which the id is a hash of
    recipe: RunSettings = Field(default_factory=dict)  # all of them, without the inputs' paths
    derived: RunSettings = Field(default_factory=dict)  # those that model.size and train.minutes stood for
    name: str | None = None
    is_trial: bool = False  # of a sweep, so no night resumes it or decides on it
    created: str = ""  # when it was first started
    started: str = ""  # when it was last started or resumed
    started_from: str | None = None  # the run whose model it began with
    parent_folder: str = LAST  # which of that run's models
    unseen_tail: float | None = None  # the least share that a tail split held out for it or an ancestor
    diverged: bool = False  # trying it again would end the same way, so newer data does not wait for it
    given_up: str | None = None  # why it cannot be resumed
    outcome: Outcome | None = None  # set once the model is saved
    weights: dict[str, int] = Field(default_factory=dict)  # the bytes of each weights file in model/
    freed: bool = False  # its weights were removed to save space
    awaits_decision: bool = False  # from its start until it is promoted or not
    evaluation: Evaluation | None = None
    verdict: Verdict | None = None
    format: int = 1
