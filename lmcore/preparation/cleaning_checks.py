"""Refusing a build in which cleaning plainly did not do what was meant, such as one that empties a source."""

from collections import Counter
from collections.abc import Iterable

from lmcore.base.errors import InputError
from lmcore.cleaning.filtering import Filtered
from lmcore.cleaning.selection import Selection
from lmcore.cleaning.settings import CleanSettings
from lmcore.recipe import Recipe
from lmcore.vision.settings import VISION

ENOUGH_TO_JUDGE = 20  # documents
SURELY_ANOTHER_LANGUAGE = 0.9  # the share of those judged that lack English stop words


def check_sources_survive(recipe: Recipe, selections: Iterable[Selection]) -> None:
    dropped: dict[str, Counter[str]] = {}
    kept = Counter[str]()
    for selection in selections:
        dropped.setdefault(selection.source, Counter()).update(selection.drops.counts)
        kept[selection.source] += selection.rows
    if recipe.vision and VISION in dropped and not kept[VISION]:
        raise InputError(
            f"vision.path gives no usable sample: all were dropped ({_reasons(dropped[VISION])})."
        )
    for source, counts in dropped.items():
        _check_source_survives(recipe, source, kept[source], counts)
    if recipe.sources and not any(kept[source] for source in recipe.sources):
        why = _reasons(sum((dropped.get(source, Counter()) for source in recipe.sources), Counter()))
        raise InputError(
            f"No document is left: {f'all were dropped ({why})' if why else 'the files are empty'}."
        )


def _reasons(dropped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in (+dropped).items())


def _check_source_survives(recipe: Recipe, source: str, kept: int, dropped: Counter[str]) -> None:
    settings, non_english = recipe.all_sources[source], dropped["gopher_stop_words"]
    by_rules = sum(count for reason, count in dropped.items() if reason.startswith(("gopher_", "c4_")))
    is_required = (settings.weight or settings.split == "validation") and dropped.total() > dropped["empty"]
    if not kept and not non_english and (is_required or by_rules >= ENOUGH_TO_JUDGE):
        raise InputError(
            f"Cleaning would leave nothing of the source {source!r} ({_reasons(dropped)}). Remove the source, or "
            "set `filters: false` on it."
        )
    if non_english >= ENOUGH_TO_JUDGE and non_english > SURELY_ANOTHER_LANGUAGE * (non_english + kept):
        raise InputError(
            f"Gopher's rules are for English, and would leave {kept:,} documents of the source "
            f"{source!r}: {non_english:,} have no English stop words. Set `filters: false` on that source."
        )


def check_conditions_tested(settings: CleanSettings, filtered: Iterable[Filtered]) -> None:
    tested, unchecked = Counter[str](), Counter[str]()
    for part in filtered:
        tested.update(part.tested)
        unchecked.update(part.unchecked)
    for filter in settings.filters:
        if filter.condition and not tested[filter.name] and unchecked[f"{filter.name}, with no such value"]:
            raise InputError(
                f"clean.filters: no document has a value in {filter.condition['field']!r} that `{filter.name}` can "
                "be tested on. Check the field's name and type; a nested one is written as metadata.language."
            )
