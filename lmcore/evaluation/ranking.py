"""Where a model ranks the right documents for each search."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from lmcore.evaluation.entries import Corpus, Entry, Loss, Ranks, Search
from lmcore.models.embedding import EmbeddingModel

NEAREST = 3  # documents that are kept for the monitor to show


def rank(
    embedder: EmbeddingModel, entries: Sequence[Entry], on_progress: Callable[[float], None]
) -> Iterator[tuple[str, Loss]]:
    """Yield each search's ranks. Those with pictures are left out for a model that reads only text."""
    by_corpus: dict[Corpus, list[tuple[Entry, Search]]] = {}
    for entry in entries:
        if isinstance(entry.item, Search):
            by_corpus.setdefault(entry.item.corpus, []).append((entry, entry.item))
    for corpus, searches in by_corpus.items():
        queries = [search.query for _, search in searches]
        if not embedder.media_settings and any(item.media for item in (*queries, *corpus.documents)):
            continue
        prompts = embedder.prompter.encode(queries, embedder.query_instruction)
        prompts += embedder.prompter.encode(corpus.documents)
        each = sum(entry.bytes for entry, _ in searches) / len(prompts)
        vectors = embedder.vectors(prompts, on_progress=partial(_report, on_progress, each))
        for (entry, search), vector in zip(searches, vectors, strict=False):
            yield entry.key, Loss(entry.bytes, [], ranks=_ranks(vectors[len(queries) :] @ vector, search))


def _report(on_progress: Callable[[float], None], bytes_each: float, prompts: int) -> None:
    on_progress(bytes_each * prompts)


def _ranks(similarities: np.ndarray, search: Search) -> Ranks:
    similarities = np.nan_to_num(similarities, nan=-1)
    is_relevant = np.isin(np.arange(len(similarities)), search.relevant)
    # In a tie the right document comes last, so a model that gives every item one vector scores nothing.
    order = np.lexsort((is_relevant, -similarities.round(6)))
    order = order[order != search.itself]
    return Ranks(
        (np.flatnonzero(is_relevant[order]) + 1).tolist(), order[:NEAREST].tolist(), len(similarities)
    )
