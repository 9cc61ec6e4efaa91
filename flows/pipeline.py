"""The flows. Each reads its recipe afresh, so a scheduled run sees every edit."""

from typing import Literal

from prefect import State

from flows.outcome import run_recipe
from flows.setup import AcceptLoss, Name, Overrides, Profile, RebuildVocab, RecipePath, max_loss, recipe_flow
from lmcore.commands.results import Result, training_result, vocabulary_result
from lmcore.dataset.summary import DatasetSummary
from lmcore.preparation.build import retrying_build
from lmcore.recipe import Recipe
from lmcore.runs.results import TrainingResult
from lmcore.training.launch import check_settings
from tasks import stages
from tasks.runtime.reporting import reporter
from tasks.training import evaluate_model, promote_model, sample_model, train_model


@retrying_build
def prepare_dataset(
    recipe: Recipe,
    rebuild_vocab: bool = False,
    accept_loss: bool = False,
    until: str | None = None,
    is_trial: bool = False,
) -> Result:
    with stages.start_build(recipe, rebuild_vocab) as build:
        files = stages.find_files(build)
        will_tokenize = until is None
        documents = stages.load_documents(build, files, will_tokenize)
        sets = stages.load_evaluation_sets(build, files)
        filtered = stages.filter_documents(build, documents, sets)
        media = stages.decode_media(build, filtered)
        kept = stages.select_documents(build, filtered, media)
        vocabulary = stages.build_vocabulary(build, kept)
        if until == "vocab":
            return vocabulary_result(recipe.output, vocabulary.value)
        shards = stages.tokenize_shards(build, kept, vocabulary)
        samples = stages.make_vision_inputs(build, kept, vocabulary)
        if is_trial:
            return Result(dataset=stages.add_trial_version(build, kept, vocabulary, shards, samples))
        dataset = stages.publish_dataset(
            build, kept, vocabulary, shards, samples, max_loss(recipe, accept_loss)
        )
        reporter().recorder.published(dataset)
        stages.preview_dataset(build, dataset)
        return Result(dataset=dataset, export=stages.export_dataset(build, dataset))


def make_model(recipe: Recipe, name: str | None, dataset: DatasetSummary | None = None) -> TrainingResult:
    trained = train_model(recipe, dataset, name)
    scored = evaluate_model(recipe, trained)
    training = promote_model(recipe, scored)
    reporter().recorder.decided(training)
    sample_model(recipe, training)
    return training


@recipe_flow
def pipeline(
    recipe: RecipePath,
    profile: Profile = None,
    overrides: Overrides = None,
    rebuild_vocab: RebuildVocab = False,
    accept_loss: AcceptLoss = False,
    name: Name = None,
) -> State:
    """Prepare the dataset, train on it, and promote the model if it is no worse."""

    def work(settings: Recipe) -> Result:
        check_settings(settings)
        prepared = prepare_dataset(settings, rebuild_vocab, accept_loss)
        return prepared.with_training(make_model(settings, name, prepared.dataset))

    return run_recipe(work, recipe, profile, overrides, name)


@recipe_flow
def prepare(
    recipe: RecipePath,
    profile: Profile = None,
    overrides: Overrides = None,
    rebuild_vocab: RebuildVocab = False,
    accept_loss: AcceptLoss = False,
    until: Literal["vocab"] | None = None,
) -> State:
    """Turn the recipe's files into a published dataset, redoing only what changed."""

    def work(settings: Recipe) -> Result:
        return prepare_dataset(settings, rebuild_vocab, accept_loss, until)

    return run_recipe(work, recipe, profile, overrides)


@recipe_flow
def train(
    recipe: RecipePath, profile: Profile = None, overrides: Overrides = None, name: Name = None
) -> State:
    """Train on the published dataset or resume, and promote the model if it is no worse."""

    def work(settings: Recipe) -> Result:
        return training_result(settings.output, make_model(settings, name))

    return run_recipe(work, recipe, profile, overrides, name)
