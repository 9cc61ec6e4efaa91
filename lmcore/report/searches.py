"""A few held-out queries with what a run's model found for them. They are kept with the run, as its samples are."""

from lmcore.evaluation.entries import Search
from lmcore.evaluation.held_out import HeldOut
from lmcore.evaluation.subjects import saved_losses
from lmcore.recipe import Recipe
from lmcore.report.preview import as_data_url, jpeg_of, take_in_turn
from lmcore.retrieval.items import SHOWN_CHARS, Item, Medium
from lmcore.runs.exposure import version_of
from lmcore.runs.run import Run
from lmcore.storage import layout
from lmcore.storage.store import Stored

SEARCHES = 4
PICTURES_PER_ITEM = 2


class ShownItem(Stored):
    text: str
    pictures: list[str]  # as data: URLs
    is_positive: bool


class ShownSearch(Stored):
    origin: str
    query: ShownItem
    nearest: list[ShownItem]
    rank: int  # of its best positive
    documents: int


class _Saved(Stored):
    searches: list[ShownSearch]


def save_searches(recipe: Recipe, run: Run) -> None:
    """Write them, unless that is done. Scoring kept each search's nearest documents, so this loads no model."""
    evaluation = run.record.evaluation
    if read_searches(run) or not (
        evaluation and run.has_dataset and (saved := saved_losses(run, evaluation.folder))
    ):
        return
    sets = HeldOut(version_of(run), [run], recipe.train.eval_tokens).validation()
    shown = []
    for key, search, _ in take_in_turn(sets.values(), SEARCHES):
        if isinstance(search, Search) and key in saved.losses and (ranks := saved.losses[key].ranks):
            nearest = [
                _shown(search.corpus.documents[index], index in search.relevant) for index in ranks.nearest
            ]
            shown.append(
                ShownSearch(
                    origin=search.origin,
                    query=_shown(search.query, is_positive=False),
                    nearest=nearest,
                    rank=ranks.of_relevant[0],
                    documents=ranks.documents,
                )
            )
    run.store.save_record(run.samples_file, _Saved(searches=shown), scratch=layout.LOCKS)


def read_searches(run: Run) -> list[ShownSearch]:
    saved = run.store.load_record(run.samples_file, _Saved)
    return saved.searches if saved else []


def _shown(item: Item[Medium], is_positive: bool) -> ShownItem:
    pictures = [as_data_url(jpeg_of(medium.load().pixels)) for medium in item.media[:PICTURES_PER_ITEM]]
    text = item.text[:SHOWN_CHARS] + ("…" if len(item.text) > SHOWN_CHARS else "")
    return ShownItem(text=text, pictures=pictures, is_positive=is_positive)
