"""Refusing the ways in which cleaning does not do what was meant, and the counts would not say so."""

from collections import Counter
from collections.abc import Iterable, Sequence

from lmcore.base.errors import InputError
from lmcore.cleaning.parts import Filtered
from lmcore.cleaning.settings import CleanSettings
from lmcore.preparation.cleaning import Cleaned
from lmcore.recipe import Recipe

ENOUGH_TO_JUDGE = 20  # documents
SURELY_ANOTHER_LANGUAGE = 0.9  # the share of those judged that lack English stop words


def check_outcome(recipe: Recipe, cleaned: Sequence[Cleaned], filtered: Iterable[Filtered]) -> None:
    dropped: dict[str, Counter[str]] = {}
    kept = Counter[str]()
    for unit, part, _, drops in cleaned:
        dropped.setdefault(unit.source, Counter()).update(drops.counts)
        kept[unit.source] += part.rows - sum(drops.counts.values())
    for source, counts in dropped.items():
        _check_source_survives(recipe, source, kept[source], counts)
    _check_conditions_tested(recipe.clean, filtered)
    if recipe.sources and not kept.total():
        why = _reasons(sum(dropped.values(), Counter()))
        raise InputError(
            f"No document is left: {f'all were dropped ({why})' if why else 'the files are empty'}."
        )


def _reasons(dropped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in (+dropped).items())


def _check_source_survives(recipe: Recipe, source: str, kept: int, dropped: Counter[str]) -> None:
    settings, foreign = recipe.sources[source], dropped["gopher_stop_words"]
    by_rules = sum(count for reason, count in dropped.items() if reason.startswith(("gopher_", "c4_")))
    relied_on = (settings.weight or settings.split == "validation") and dropped.total() > dropped["empty"]
    if not kept and not foreign and (relied_on or by_rules >= ENOUGH_TO_JUDGE):
        raise InputError(
            f"Cleaning would leave nothing of the source {source!r} ({_reasons(dropped)}). Remove the source, or "
            "set `filters: false` on it."
        )
    if foreign >= ENOUGH_TO_JUDGE and foreign > SURELY_ANOTHER_LANGUAGE * (foreign + kept):
        raise InputError(
            f"Gopher's rules are for English, and would leave {kept:,} documents of the source "
            f"{source!r}: {foreign:,} have no English stop words. Set `filters: false` on that source."
        )


def _check_conditions_tested(settings: CleanSettings, filtered: Iterable[Filtered]) -> None:
    tested, unchecked = Counter[str](), Counter[str]()
    for part in filtered:
        tested.update(part.tested)
        unchecked.update(part.unchecked)
    for one in settings.filters:
        if one.condition and not tested[one.where or ""] and unchecked[f"{one.where}, with no such value"]:
            raise InputError(
                f"clean.filters: no document has a value in {one.condition['field']!r} that `{one.where}` can "
                "be tested on. Check the field's name and type; a nested one is written as metadata.language."
            )
