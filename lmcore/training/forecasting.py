"""What a run would take, worked out before it starts and without making any weights."""

from lmcore.models.devices import choose_device
from lmcore.recipe import Recipe
from lmcore.runs.results import Forecast
from lmcore.runs.run import Run
from lmcore.training.corpus import Corpus
from lmcore.training.memory import estimate_needs, fit_to_memory, rows_per_pass
from lmcore.training.sizing import Sizer, inherited_shape
from lmcore.training.speed import measure_device


def check_can_fit(recipe: Recipe) -> None:
    """Refuse a model that cannot be built or cannot fit, whatever the data turns out to be."""
    device, processes = choose_device(recipe.train.device), recipe.train.processes
    untimed = recipe.model_copy(update={"train": recipe.train.model_copy(update={"minutes": None})})
    choice = Sizer(untimed, Corpus(vocab_size=1, text_tokens=0), device, processes).choose()
    fit_to_memory(choice.cost, choice.recipe, device, processes)


def forecast(recipe: Recipe, corpus: Corpus, run: Run | None) -> Forecast:
    """`run` is the one that would be started or resumed, if the dataset is ready."""
    device, processes = choose_device(recipe.train.device), recipe.train.processes
    sizer = Sizer(recipe, corpus, device, processes, measure_device(device), run.revision if run else None)
    if device.type == "cpu":  # where the processes share the cores
        sizer = sizer.slower_by(processes)
    if run and run.record.derived:
        choice = sizer.recorded(run.record.derived)
    else:
        choice = sizer.choose(inherited_shape(run) if run else None)
    fitted = fit_to_memory(choice.cost, choice.recipe, device, processes)
    need = estimate_needs(choice.cost, fitted, device, processes)[-1]
    steps_left = choice.steps - max(run.checkpoints() if run else (), default=0)
    return Forecast(
        parameters=choice.cost.parameters,
        steps=choice.steps,
        epochs=choice.steps * corpus.tokens_per_step(fitted.train) / corpus.tokens,
        device=str(device),
        memory_bytes=need.total(rows_per_pass(fitted, processes)),
        available_bytes=need.available,
        seconds=steps_left * sizer.step_seconds(fitted, choice.cost),
        settings=choice.derived,
    )
