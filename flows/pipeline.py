"""The flows. Each reads its recipe afresh, so a scheduled run sees every edit."""

from typing import Literal

from flows.setup import AcceptLoss, Overrides, Profile, RebuildVocab, RecipePath, begin, max_loss, recipe_flow
from lmcore.commands.results import Result, training_result, vocabulary_result
from lmcore.preparation.build import retrying_build
from lmcore.recipe import Recipe
from lmcore.training.launch import check_settings
from tasks import stages
from tasks.training import train_model


@retrying_build
def prepare_dataset(
    recipe: Recipe, rebuild_vocab: bool, accept_loss: bool, until: str | None = None
) -> Result:
    with stages.start_build(recipe, rebuild_vocab) as build:
        files = stages.find_files(build)
        documents = stages.load_documents(build, files)
        filtered = stages.filter_documents(build, documents)
        media = stages.decode_media(build, filtered)
        kept = stages.select_documents(build, filtered, media)
        vocabulary = stages.build_vocabulary(build, kept)
        if until == "vocab":
            return vocabulary_result(recipe.output, vocabulary)
        shards = stages.tokenize_shards(build, kept, vocabulary)
        samples = stages.make_vision_inputs(build, kept, vocabulary)
        dataset = stages.publish_dataset(
            build, kept, vocabulary, shards, samples, max_loss(recipe, accept_loss)
        )
        stages.report_dataset(build, kept, dataset)
        return Result(dataset=dataset, export=stages.export_dataset(build, dataset))


@recipe_flow
def pipeline(
    recipe: RecipePath,
    profile: Profile = None,
    overrides: Overrides = None,
    rebuild_vocab: RebuildVocab = False,
    accept_loss: AcceptLoss = False,
) -> Result:
    """Prepare the dataset, then train on it."""
    settings = begin(recipe, profile, overrides)
    check_settings(settings)
    prepared = prepare_dataset(settings, rebuild_vocab, accept_loss)
    return prepared.with_training(train_model(settings, prepared.dataset))


@recipe_flow
def prepare(
    recipe: RecipePath,
    profile: Profile = None,
    overrides: Overrides = None,
    rebuild_vocab: RebuildVocab = False,
    accept_loss: AcceptLoss = False,
    until: Literal["vocab"] | None = None,
) -> Result:
    """Turn the recipe's files into a published dataset, redoing only what changed."""
    return prepare_dataset(begin(recipe, profile, overrides), rebuild_vocab, accept_loss, until)


@recipe_flow
def train(recipe: RecipePath, profile: Profile = None, overrides: Overrides = None) -> Result:
    """Train on the published dataset, or resume."""
    settings = begin(recipe, profile, overrides)
    return training_result(settings.output, train_model(settings))
