"""The `lmcore` command. Each subcommand imports what it needs when it runs, so that the others start fast."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from lmcore.base.errors import REBUILD_HINT, DamagedError, InputError, LmcoreError, is_explainable
from lmcore.base.redaction import redact
from lmcore.base.terminal import printable
from lmcore.base.urls import is_url
from lmcore.report.words import counted
from lmcore.storage import layout

app = typer.Typer(
    help="Raw files in, trained model out, redoing only what changed.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="The recipe, a YAML file.")]
Output = Annotated[str, typer.Argument(metavar="OUTPUT", help="The recipe's output folder.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Overrides, such as optimizer.lr=1e-3.")
]
Profile = Annotated[str | None, typer.Option(metavar="NAME", help="Lay this profile over the recipe.")]
Version = Annotated[str | None, typer.Option(metavar="ID", help="This version, not the current one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Name = Annotated[
    str | None, typer.Option(metavar="TEXT", help="A name for the run, to use in place of its id.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or mps.")]
RebuildVocab = Annotated[bool, typer.Option("--rebuild-vocab", help="Replace the kept vocabulary.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"lmcore {version('lmcore')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where to put it.")] = Path("out/demo"),
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline offline, on data that Python has."""
    from flows.cli.demo import run_demo

    result, text = run_demo(folder)
    show(result, text, as_json)


@app.command()
def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder, a file or a glob.")],
    recipe: Annotated[Path, typer.Option(metavar="FILE", help="The recipe to write.")] = Path("recipe.yaml"),
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A model to fine-tune: a folder, or a name on the hub.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the recipe if it exists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Look at some files and write a recipe for them."""
    from flows.cli.views.init import describe_starter
    from lmcore.commands.init.drafting import write_starter

    result = write_starter(path, recipe, force, model)
    show(result, describe_starter(result), as_json)


@app.command()
def run(
    recipe: RecipeFile,
    overrides: Overrides = None,
    profile: Profile = None,
    rebuild_vocab: RebuildVocab = False,
    name: Name = None,
    as_json: AsJson = False,
) -> None:
    """Prepare the dataset, train on it, and promote the model if it is no worse."""
    _run_flow("pipeline", recipe, profile, overrides, as_json, rebuild_vocab=rebuild_vocab, name=name)


@app.command()
def prepare(
    recipe: RecipeFile,
    overrides: Overrides = None,
    profile: Profile = None,
    until: Annotated[
        Literal["vocab"] | None, typer.Option(help="Stop after this stage and publish nothing.")
    ] = None,
    rebuild_vocab: RebuildVocab = False,
    as_json: AsJson = False,
) -> None:
    """Turn the recipe's files into a dataset."""
    _run_flow("prepare", recipe, profile, overrides, as_json, rebuild_vocab=rebuild_vocab, until=until)


@app.command()
def train(
    recipe: RecipeFile,
    overrides: Overrides = None,
    profile: Profile = None,
    name: Name = None,
    as_json: AsJson = False,
) -> None:
    """Train on the published dataset, and promote the model if it is no worse."""
    _run_flow("train", recipe, profile, overrides, as_json, name=name)


@app.command()
def sweep(
    recipe: RecipeFile,
    values: Annotated[list[str], typer.Argument(metavar="KEY=A,B", help="Such as optimizer.lr=1e-3,3e-3.")],
    profile: Profile = None,
    as_json: AsJson = False,
) -> None:
    """Train each combination of some settings, and rank them on one held-out set."""
    from flows.cli.views.scores import describe_ranking
    from flows.serve.connection import connected
    from lmcore.base.redaction import with_variables
    from lmcore.commands.sweep import combinations
    from lmcore.recipe import load_recipe

    values = list(map(with_variables, values))  # Prefect stores them, and the runs are named after them
    settings = load_recipe(recipe, profile, combinations(str(recipe), profile, values)[0].overrides)
    settings.check_prefect_can_name_it()
    with connected():
        from flows.sweep import sweep as sweep_flow

        ranking: Any = sweep_flow(str(settings.file), profile, values)
    show(ranking, describe_ranking(ranking), as_json)


@app.command()
def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An output, a model's folder or a hub name.")],
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH",
            help="Files of text, questions or pairs, or an output. By default, the model's own.",
        ),
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="This run of the output, not its model.")
    ] = None,
    text: Annotated[list[str] | None, typer.Option(metavar="FIELD", help="Score this field as text.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Score a model in bits per byte, on questions by accuracy, and on pairs by NDCG@10."""
    from flows.cli.views.scores import describe_evaluated
    from lmcore.commands import evaluate as evaluating
    from tasks.runtime.progress import ScoringBars

    model, *paths = (
        _output_folder(place) if place.endswith((".yaml", ".yml")) else place
        for place in [model, *(paths or [])]
    )
    with ScoringBars() as bars:
        result = evaluating.evaluate(model, paths, run, text or [], device, bars)
    show(result, describe_evaluated(result), as_json)


@app.command()
def runs(
    output: Output,
    named: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="Rank these, on the held-out text that they share."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs, with their scores and what differs between them."""
    from flows.cli.views.scores import describe_runs
    from lmcore.commands.runs import list_runs

    result = list_runs(_output_folder(output), named or [])
    show(result, describe_runs(result, bool(named)), as_json)


@app.command()
def promote(
    output: Output,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's id or name, or a dataset version's id.")],
    as_json: AsJson = False,
) -> None:
    """Make a run the model, whatever its scores."""
    from flows.cli.views.scores import describe_switch
    from lmcore.commands import switching

    output = _output_folder(output)
    result = switching.promote(output, run)
    show(result, describe_switch(result, output), as_json)


@app.command()
def rollback(
    output: Output,
    dataset: Annotated[bool, typer.Option("--dataset", help="Return to the version before instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Return to the model before."""
    from flows.cli.views.scores import describe_switch
    from lmcore.commands import switching

    output = _output_folder(output)
    result = switching.roll_back_dataset(output) if dataset else switching.roll_back_model(output)
    show(result, describe_switch(result, output), as_json)


@app.command()
def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    profile: Profile = None,
    rebuild_vocab: RebuildVocab = False,
    as_json: AsJson = False,
) -> None:
    """Say what a run would redo and why, and what training would take, without doing it."""
    from flows.cli.views.plan import describe_plan
    from lmcore.commands import plan as planning
    from lmcore.recipe import load_recipe

    result = planning.plan(load_recipe(recipe, profile, overrides or []), rebuild_vocab)
    show(result, describe_plan(result), as_json)


@app.command()
def serve(
    recipes: Annotated[
        list[str] | None,
        typer.Argument(metavar="RECIPE|KEY=VALUE", help="Recipes, then overrides."),
    ] = None,
    profile: Profile = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback; 0 takes any free one.")] = 4200,
) -> None:
    """Start the monitor, and run each recipe on its schedule."""
    from flows.serve import serving

    overrides = [word for word in recipes or [] if "=" in word and not Path(word).exists()]
    files = [Path(word) for word in recipes or [] if word not in overrides]
    serving.serve(files, profile, overrides, port)


@app.command()
def verify(output: Output, version: Version = None, as_json: AsJson = False) -> None:
    """Check every file, count and id against the manifest."""
    from lmcore import Dataset
    from lmcore.dataset.verification import find_problems

    dataset = Dataset.open(_output_folder(output), version)
    problems, files = find_problems(dataset), len(dataset.manifest.files)
    if as_json or not problems:
        result = {"id": dataset.id, "files": files, "problems": problems}
        show(result, f"Dataset {dataset.id} is whole: {counted(files, 'file')} checked.", as_json)
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems[:50])
        raise DamagedError(f"Dataset {dataset.id} did not pass:{listed}\n{REBUILD_HINT}")


@app.command()
def gc(
    output: Output,
    keep: Annotated[int, typer.Option(min=1, help="Keep this many of the newest versions.")] = 1,
    keep_runs: Annotated[
        int | None,
        typer.Option(
            min=1, help="Remove the weights of all but this many runs. [default: a recipe's keep_runs]"
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove old versions, unused cache and spent checkpoints."""
    from flows.cli.views.gc import describe_garbage
    from lmcore.commands.gc import collect
    from lmcore.recipe import load_recipe

    if keep_runs is None and Path(output).is_file():
        keep_runs = load_recipe(output).keep_runs
    result = collect(_output_folder(output), keep, dry_run, keep_runs)
    show(result, describe_garbage(result), as_json)


@app.command()
def pin(
    output: Output,
    version: Annotated[str | None, typer.Argument(metavar="ID", help="By default, the current one.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the pin off.")] = False,
    as_json: AsJson = False,
) -> None:
    """Keep a version of the dataset from being removed."""
    from lmcore.dataset import versions
    from lmcore.storage.opening import open_store

    store = open_store(_output_folder(output))
    version = versions.set_pin(store, version, not remove)
    state = "no longer pinned" if remove else "pinned"
    show({"pinned": versions.pins(store)}, f"Version {version} is {state}.", as_json)


@app.command()
def inspect(
    target: Annotated[str, typer.Argument(metavar="OUTPUT", help="An output folder, or a recipe.")],
    overrides: Overrides = None,
    profile: Profile = None,
    documents: Annotated[int, typer.Option(min=0, help="Documents to show.")] = 5,
    chars: Annotated[int, typer.Option(min=0, help="Characters of each document.")] = 200,
    windows: Annotated[int, typer.Option(min=0, help="Input and target windows to show.")] = 3,
    ids: Annotated[int, typer.Option(min=0, help="Ids of each window.")] = 20,
    window_chars: Annotated[int, typer.Option(min=0, help="Characters of each window.")] = 80,
    seq_length: Annotated[int, typer.Option(min=1, help="Tokens in a window.")] = 256,
    split: Annotated[Literal["train", "validation"] | None, typer.Option(help="Only this split.")] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="Only this source.")] = None,
    dropped: Annotated[
        str | None, typer.Option(metavar="REASON", help="Show what was dropped for this.")
    ] = None,
    samples: Annotated[int, typer.Option(min=0, help="Vision samples to show.")] = 6,
    sheet: Annotated[
        Path | None, typer.Option(metavar="PNG", help="Where to write their contact sheet.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show sample documents, windows and counts."""
    from flows.cli.views.inspection import describe_dropped, describe_inspection
    from lmcore import Dataset
    from lmcore.commands import inspection
    from lmcore.recipe import load_recipe

    amounts = inspection.Amounts(documents, chars, windows, ids, window_chars, seq_length)
    is_recipe = Path(target).is_file() or target.endswith((".yaml", ".yml"))
    if not is_recipe and (overrides or profile):
        raise InputError(f"Profiles and overrides are for a recipe, but {target} is not one.")
    recipe = load_recipe(target, profile, overrides or []) if is_recipe else None
    output = recipe.output if recipe else target
    if dropped:
        examples = inspection.inspect_dropped(Dataset.open(output), dropped, amounts, source)
        show(examples, describe_dropped(examples), as_json)
        return
    if recipe and not Dataset.exists(output):
        result = inspection.inspect_recipe(recipe, amounts, source)
    else:
        dataset = Dataset.open(output)
        result = inspection.inspect_dataset(dataset, amounts, split, source)
        sheet = sheet or Path("" if is_url(output) else output, layout.CONTACT_SHEET)
        if shown := inspection.inspect_samples(dataset, samples, sheet, split):
            result = result.model_copy(update={"samples": shown, "contact_sheet": str(sheet.absolute())})
    show(result, describe_inspection(result), as_json)


@app.command()
def trace(
    output: Output,
    step: Annotated[int, typer.Option(help="Counted from 1, as in metrics.jsonl.")],
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="By default, the run that started last.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the files and lines that fed a training step."""
    from flows.cli.views.trace import describe_trace
    from lmcore.commands import trace as tracing

    result = tracing.trace(_output_folder(output), step, run)
    show(result, describe_trace(result), as_json)


@app.command()
def find(
    output: Output,
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="In any letter case. - reads it from standard input.")
    ],
    as_json: AsJson = False,
) -> None:
    """Say where a text is, in which versions, and which runs trained on them."""
    from flows.cli.views.find import describe_found
    from lmcore.commands import find as finding
    from tasks.runtime.home import home

    result = finding.find(_output_folder(output), sys.stdin.read() if text == "-" else text, [str(home())])
    show(result, describe_found(result), as_json)


@app.command()
def export(
    output: Output,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new folder, or an earlier export.")],
    format: Annotated[
        str, typer.Option(help="jsonl or parquet for text; bin (nanoGPT), megatron or tfrecord for ids.")
    ],
    as_json: AsJson = False,
) -> None:
    """Write the cleaned text, or the ids in another trainer's format."""
    from flows.cli.views.run import describe_result
    from lmcore import Dataset
    from lmcore.commands.results import Result
    from lmcore.export.settings import local_only
    from lmcore.export.writing import export_once

    written = export_once(Dataset.open(_output_folder(output)), Path(local_only(destination)), format)
    show({"export": written}, describe_result(Result(export=written)), as_json)


@app.command()
def generate(
    output: Output,
    prompt: Annotated[str, typer.Option(help="The text to continue, or the question to answer.")] = "",
    image: Annotated[Path | None, typer.Option(help="A picture for a vision model.")] = None,
    video: Annotated[Path | None, typer.Option(help="A clip for a vision model.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to write.")] = 200,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, help="0 takes the likeliest token. [default: 0.8, or 0 for an answer]"),
    ] = None,
    top_k: Annotated[int, typer.Option(min=0, help="Choose among this many tokens; 0 for all.")] = 50,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the sample repeatable.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Sample text from the model."""
    from lmcore.models.generate import Sampler

    sampler = Sampler(_output_folder(output), max_tokens, temperature, top_k, seed, device)
    answering = bool(image or video or sampler.has_vision)
    written = sampler.answer(prompt, image, video) if answering else sampler.complete(prompt)
    text = written if answering else prompt + written
    show({"prompt": prompt, "completion": written, "text": text}, text, as_json)


@app.command()
def chat(
    output: Output,
    prompt: Annotated[str | None, typer.Option(help="Ask this one question, and end.")] = None,
    system: Annotated[str | None, typer.Option(help="A system turn to open the conversation with.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the answers repeatable.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Hold a conversation with the model."""
    from flows.cli.chat import questions, talk
    from lmcore.models.chatting import Conversation
    from lmcore.models.generate import Sampler

    sampler = Sampler(_output_folder(output), max_tokens, temperature, seed=seed, device=device)
    conversation, asked = Conversation(sampler, system), questions() if prompt is None else [prompt]
    if as_json:
        answers = [conversation.answer(question) for question in asked]
        show({"text": answers[-1] if answers else "", "messages": conversation.messages}, "", as_json)
    else:
        talk(conversation, asked)


@app.command()
def embed(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An output, a model's folder or a hub name.")],
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a glob.")],
    to: Annotated[str, typer.Option(metavar="FILE", help="The Parquet file to write.")],
    keys: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUE", help="How to read the files, as for a source: keep=id, encoding=gbk."
        ),
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(
            "--field", "--text", metavar="NAME", help="Embed this field. [default: text, image and video]"
        ),
    ] = None,
    query: Annotated[
        bool, typer.Option("--query", help="Use the instruction that its queries trained with.")
    ] = False,
    instruction: Annotated[str | None, typer.Option(metavar="TEXT", help="Use this instruction.")] = None,
    dimensions: Annotated[int | None, typer.Option(min=1, help="Keep only the first so many.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Write a vector for each text, picture and clip."""
    from flows.cli.embed import describe_embedded, embed_with_progress
    from lmcore.base.recipe_layers import parse_overrides
    from lmcore.commands.embed.files import Options

    if several := [word for word in keys or [] if "=" not in word]:
        raise InputError(
            f"PATH is one file, folder or glob, but {several[0]} is a second. Put a glob in quotes."
        )
    if len({word.partition("=")[0] for word in keys or []}) < len(keys or []):
        raise InputError("A key is given twice. For several values, write a list, as in 'keep=[id, title]'.")
    settings = {"path": path, "text": field or [], **parse_overrides(keys or [])}
    model = _output_folder(model) if model.endswith((".yaml", ".yml")) else model
    result = embed_with_progress(model, settings, to, Options(query, instruction, dimensions), device)
    show(result, describe_embedded(result), as_json)


def _output_folder(output: str) -> str:
    """Return the output that an argument names. A recipe stands for its output."""
    from lmcore.recipe import load_recipe
    from lmcore.storage.opening import open_store

    folder = load_recipe(output).output if Path(output).is_file() else output
    open_store(folder).check_reachable()
    return folder


def _run_flow(
    flow: str, recipe: Path, profile: str | None, overrides: list[str] | None, as_json: bool, **options: Any
) -> None:
    from flows.serve.connection import connected
    from lmcore.recipe import load_recipe, without_secrets

    overrides = without_secrets(recipe, profile, overrides or [])
    settings = load_recipe(recipe, profile, overrides)  # a wrong recipe needs no server
    settings.check_prefect_can_name_it()
    if flow != "train":
        settings.check_paths_exist()
    with connected() as flows:
        result = getattr(flows, flow)(str(settings.file), profile, overrides, **options)
    from flows.cli.views.run import describe_result  # late, so that the server starts up meanwhile

    show(result, describe_result(result), as_json)


def show(result: object, text: str, as_json: bool) -> None:
    """Print a command's result: its record as JSON, or the text that describes it."""
    from pydantic_core import to_jsonable_python

    print(json.dumps(result, indent=2, default=to_jsonable_python) if as_json else printable(text))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="lmcore")
    except LmcoreError as error:
        print(f"lmcore: {printable(error)}", file=sys.stderr)
        sys.exit(error.exit_status)
    except Exception as error:
        if not is_explainable(error):
            raise
        print(f"lmcore: {printable(redact(str(error)))}", file=sys.stderr)
        sys.exit(1)
