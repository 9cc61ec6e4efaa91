"""What is scored, and what scoring it gives. Importing this does not load torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmcore.base.hashing import digest
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.samples import SampleReader
from lmcore.documents.items import Item
from lmcore.retrieval import items as retrieval


class VisionItem(NamedTuple):
    """A vision sample, whose answers are scored. Its pixels are read only then."""

    dataset: Dataset
    reader: SampleReader
    number: int


class ChatItem(NamedTuple):
    """A chat sample, whose answers are scored."""

    dataset: Dataset
    ids: np.ndarray
    is_answer: np.ndarray


@dataclass(frozen=True, eq=False)
class Corpus:
    """What some searches look through. It is embedded once for all of them."""

    documents: Sequence[retrieval.Item[retrieval.Medium]]


class Search(NamedTuple):
    """A held-out query, whose positives should be the nearest documents."""

    query: retrieval.Item[retrieval.Medium]
    relevant: list[int]  # indices in the corpus
    itself: int | None  # a document that equals the query, and so is passed over
    corpus: Corpus
    split_hash: int
    origin: str


class Ranks(NamedTuple):
    """How a model did on one search."""

    of_relevant: list[int]  # counted from 1, the best first
    nearest: list[int]  # indices in the corpus
    documents: int  # in the corpus


class Entry(NamedTuple):
    key: str  # the same for the same item, in any version and vocabulary
    item: Item | VisionItem | ChatItem | Search
    bytes: int  # of what is predicted


class Loss(NamedTuple):
    """A model's loss on one entry."""

    bytes: int
    nats: list[float]  # a long text has several, for consecutive stretches of about equal length
    correct: bool | None = None
    correct_norm: bool | None = None
    ranks: Ranks | None = None  # a search has these, and no nats


Sets = Mapping[str, Sequence[Entry]]  # by name
Losses = dict[str, Loss]  # by entry's key


def entry_for(item: Item) -> Entry:
    predicted = item if isinstance(item, str) else item.answers[item.gold]
    return Entry(digest(item)[:16], item, len(predicted.encode()))


def all_entries(*groups: Sets) -> list[Entry]:
    return [entry for sets in groups for entries in sets.values() for entry in entries]
