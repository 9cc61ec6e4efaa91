"""What `lmcore train` does: train a model, and add the run to report.html."""

from lmcore.recipe import Recipe
from lmcore.report.page import update_page
from lmcore.report.sections import Section
from lmcore.report.training import training_sections
from lmcore.runs.run import TrainingResult
from lmcore.storage.opening import open_store
from lmcore.training.events import Listener, ignore
from lmcore.training.launch import train_recipe


def train_and_report(recipe: Recipe, on_event: Listener = ignore) -> tuple[TrainingResult, list[Section]]:
    """Train or resume the recipe's run, and return its result with the sections written to report.html."""
    training = train_recipe(recipe, on_event)
    sections = training_sections(recipe, training)
    update_page(open_store(recipe.output), recipe.file.stem, "training", sections)
    return training, sections
