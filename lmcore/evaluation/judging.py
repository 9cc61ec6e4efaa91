"""Whether a finished run is fit to become the model, and why.

It and the model are compared item by item, on text that neither has trained on. Each set is also compared with its
anchor, the best that any model in the line has done there, so that small losses cannot add up night after night.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lmcore.base.errors import DamagedError
from lmcore.dataset.dataset import Dataset
from lmcore.evaluation.entries import Entry, Losses, Sets, all_entries
from lmcore.evaluation.held_out import HeldOut
from lmcore.evaluation.statistics import compare, learnable
from lmcore.evaluation.subjects import START, Subject, losses_file, model_of, start_of, with_saved_losses
from lmcore.recipe import Recipe
from lmcore.runs.choosing import why_overruled
from lmcore.runs.events import Listener
from lmcore.runs.exposure import version_of
from lmcore.runs.promotions import Model
from lmcore.runs.records import Comparison, Verdict
from lmcore.runs.run import Run
from lmcore.runs.settings import PromoteSettings
from lmcore.storage import layout
from lmcore.storage.store import Stored

OVERALL = "overall"
ANCHORS = "anchors"
MAX_NOISE = 0.25  # however little text there is, a model that is this much worse overall is worse


class Anchor(Stored):
    run: str
    losses: Losses


class Anchors(Stored):
    sets: dict[str, Anchor]


class Finding(NamedTuple):
    is_fit: bool
    reason: str
    comparisons: Sequence[Comparison] = ()


def judge(recipe: Recipe, run: Run, folder: str, model: Model | None, on_event: Listener) -> Verdict:
    """Decide on one of a run's models. `model` is the output's present one."""
    finding = _without_scores(recipe.promote, run, model)
    if not finding:
        dataset = Dataset.open(recipe.output, run.record.dataset)
        candidate = with_saved_losses(model_of(run, folder, recipe.train.device, on_event), run, folder)
        if model:
            finding = _against_model(recipe, run, candidate, dataset, model)
        finding = finding or _against_start(recipe, run, candidate, dataset)
    is_fit, reason, comparisons = finding
    return Verdict(promoted=is_fit, reason=reason, settings=recipe.promote, comparisons=list(comparisons))


def decide(overall: Comparison, sets: Sequence[Comparison], max_regression: float) -> Finding:
    """Apply the rule: no worse overall, and no set worse by more than `max_regression`, beyond what noise explains."""
    comparisons = [overall, *sets]
    # A change in NDCG is not a share of the other's score.
    most = MAX_NOISE * overall.other if overall.is_ndcg else MAX_NOISE
    allowed = most if overall.noise is None else min(overall.noise, most)
    if overall.change > allowed:
        return Finding(False, f"It is {_describe(overall)} overall {_scores(overall)}.", comparisons)
    if worst := _worst_regression(sets, max_regression):
        limit = f"promote.max_regression allows {100 * max_regression:g}{' points' if worst.is_ndcg else '%'}"
        return Finding(
            False, f"It is {_describe(worst)} on {worst.set!r} {_scores(worst)}, and {limit}.", comparisons
        )
    if overall.change < 0:
        return Finding(True, f"It is {_describe(overall)} overall {_scores(overall)}.", comparisons)
    return Finding(
        True, f"It is as good as run {overall.against}, within noise {_scores(overall)}.", comparisons
    )


def _without_scores(settings: PromoteSettings, run: Run, model: Model | None) -> Finding | None:
    record = run.record
    if settings.when == "never":
        return Finding(
            False, "It is a trial of a sweep." if record.is_trial else "The recipe has `promote: never`."
        )
    if why := why_overruled(run):
        return Finding(False, f"It is out of date: {why}.")
    if model and model.run.created > run.created and model.run.record.dataset != record.dataset:
        return Finding(
            False, f"Run {model.run.record.id} began later, on other data, and is the model already."
        )
    if settings.when == "always":
        return Finding(True, "The recipe has `promote: always`.")
    if not run.has_dataset:
        return Finding(False, f"It cannot be scored, since its version, {record.dataset}, is gone.")
    return None


def _against_model(
    recipe: Recipe, run: Run, candidate: Subject, dataset: Dataset, model: Model
) -> Finding | None:
    """Compare the candidate with the model and with the anchors. Return None if there is no text to do that on."""
    held_out = HeldOut(dataset, [run, model.run], recipe.train.eval_tokens)
    (shared, new), fixed = held_out.shared_and_new(), held_out.fixed()
    if run.start_folder == model.switch.model_folder:
        current = start_of(run, recipe, candidate.on_event)  # which was scored before the first step
    else:
        current = model_of(model.run, model.switch.folder, recipe.train.device, candidate.on_event)
    entries, id = all_entries(shared, new, fixed), model.run.record.id
    ours, theirs = candidate.score(entries), current.score(entries)

    trusted = all_entries(shared) + learnable(all_entries(new), ours, theirs)
    if new and not trusted:  # as when garbage has replaced the data
        if not (trusted := _earlier_text(recipe, run, model, fixed)):
            return Finding(
                False, "Its held-out text looks like noise, and there is no other to compare it on."
            )
        ours, theirs = candidate.score(trusted), current.score(trusted)
    trusted = trusted or all_entries(fixed)
    if not (overall := compare(OVERALL, id, trusted, ours, theirs)):
        return None

    named = {**shared, **{f"{name} (new)": entries for name, entries in new.items()}, **fixed}
    comparisons = [compare(name, id, entries, ours, theirs) for name, entries in named.items()]
    whole = {name: [*shared.get(name, ()), *new.get(name, ())] for name in {**shared, **new}} | dict(fixed)
    comparisons += _against_anchors(run, model, whole, ours, theirs)
    finding = decide(overall, list(filter(None, comparisons)), recipe.promote.max_regression)
    if finding.is_fit and new and (old := compare(OVERALL, id, all_entries(shared), ours, theirs)):
        # New text that is easy to learn, such as a page that repeats, can make the overall gain look large.
        return finding._replace(
            reason=f"{finding.reason[:-1]}, and {amount(old)} on the earlier documents alone."
        )
    return finding


def _earlier_text(recipe: Recipe, run: Run, model: Model, fixed: Sets) -> list[Entry]:
    """Return what the model's own version holds out, else the fixed sets, else some of what the model trained on."""
    try:
        earlier = HeldOut(version_of(model.run), [run, model.run], recipe.train.eval_tokens)
        return all_entries(earlier.validation()) or all_entries(fixed) or all_entries(earlier.training())
    except DamagedError:
        return all_entries(fixed)


def _against_anchors(run: Run, model: Model, sets: Sets, ours: Losses, theirs: Losses) -> list[Comparison]:
    """Compare the run with each anchor that is not the model itself, and save the anchors that it would hand on."""
    comparisons, handed_on = [], {}
    for name, anchor in _anchors(model, sets, theirs):
        comparison = compare(name, anchor.run, sets[name], ours, anchor.losses)
        if comparison and anchor.run != model.run.record.id:
            comparisons.append(comparison)
        if comparison and comparison.change > 0:
            handed_on[name] = anchor
        else:
            handed_on[name] = Anchor(run=run.record.id, losses=_only(sets[name], ours))
    run.store.save_record(losses_file(run, ANCHORS), Anchors(sets=handed_on), scratch=layout.LOCKS)
    return comparisons


def _anchors(model: Model, sets: Sets, losses: Losses) -> Iterator[tuple[str, Anchor]]:
    """Yield each set's anchor. Whoever promotes a model by hand accepts its losses, so it is then its own."""
    saved = model.run.store.load_record(losses_file(model.run, ANCHORS), Anchors)
    earlier = saved.sets if saved and not model.switch.by_hand else {}
    for name, entries in sets.items():
        anchor = earlier.get(name)
        if anchor and anchor.run != model.run.record.id and _only(entries, anchor.losses):
            yield name, Anchor(run=anchor.run, losses=_only(entries, losses | anchor.losses))
        else:
            yield name, Anchor(run=model.run.record.id, losses=_only(entries, losses))


def _against_start(recipe: Recipe, run: Run, candidate: Subject, dataset: Dataset) -> Finding:
    if not run.has_start:
        return Finding(
            False, "There is nothing to compare it with, since the model that it began with is gone."
        )
    held_out = HeldOut(dataset, [run], recipe.train.eval_tokens)
    entries, where = all_entries(held_out.validation()) or all_entries(held_out.fixed()), "held-out text"
    if not entries:
        entries, where = all_entries(held_out.training()), "its training text, for lack of held-out text"
    start = start_of(run, recipe, candidate.on_event)
    fixed = held_out.fixed()
    ours, theirs = (subject.score(entries + all_entries(fixed)) for subject in (candidate, start))
    if not (overall := compare(OVERALL, START, entries, ours, theirs)):
        return Finding(False, "There is no text to score it on.")
    sets = list(filter(None, (compare(name, START, items, ours, theirs) for name, items in fixed.items())))
    where = where.replace("text", "pairs") if overall.is_ndcg else where
    reason = f"It is {_describe(overall)} on {where} {_scores(overall)}"
    if overall.change < 0 and (worst := _worst_regression(sets, recipe.promote.max_regression)):
        reason += f", and {amount(worst)} on {worst.set!r}, which counts only against an earlier run"
    return Finding(overall.change < 0, f"{reason}.", [overall, *sets])


def _worst_regression(sets: Sequence[Comparison], limit: float) -> Comparison | None:
    regressions = [one for one in sets if one.noise is not None and one.change > max(one.noise, limit)]
    return max(regressions, key=lambda one: one.change, default=None)


def _only(entries: Sequence[Entry], losses: Losses) -> Losses:
    return {entry.key: losses[entry.key] for entry in entries if entry.key in losses}


def _describe(comparison: Comparison) -> str:
    other = "its start" if comparison.against == START else f"run {comparison.against}"
    return f"{amount(comparison)} than {other}"


def amount(comparison: Comparison) -> str:
    """Return the change in words, such as "3% better". A point is a hundredth of NDCG."""
    if not comparison.change:
        return "no better"
    percent = 100 * abs(comparison.change)
    digits = f"{percent:,.0f}" if percent >= 10 else f"{percent:.2g}"
    unit = " points" if comparison.is_ndcg else "%"
    return f"{digits if percent >= 0.01 else 'under 0.01'}{unit} {'worse' if comparison.change > 0 else 'better'}"


def _scores(comparison: Comparison) -> str:
    return f"({comparison.other:.3f} to {comparison.candidate:.3f} {comparison.measure.name})"
