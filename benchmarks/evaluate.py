"""`lmcore evaluate` against lm-eval, on the same items and in one run. Then distilgpt2, continued on one domain."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from lmcore import load_tokenizer
from lmcore.base.hub import hub_model
from lmcore.documents.items import read_items
from lmcore.evaluation.scorer import Scorer
from lmcore.evaluation.subjects import load_folder
from lmcore.sources.listing import list_files
from lmcore.sources.settings import EvaluationSet

from harness import LMCORE, Bench, header, measure, row

CASES = ("distilgpt2", "smollm2", "domain")
MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SETS = ("hellaswag", "lambada", "piqa")
BATCH_SIZES = (1, 16)  # lm-eval's better time counts
CHOICES = {
    "output_type": "multiple_choice",
    "doc_to_text": "query",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
}
CONTINUATION = {
    "output_type": "loglikelihood",
    "doc_to_text": "context",
    "doc_to_target": "{{' ' + continuation}}",
}


def peer_python(bench: Bench) -> Path:
    """An environment with lm-eval, which shares this one's torch and transformers."""
    python = bench.work / "lm-eval/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        (packages,) = python.parents[1].glob("lib/*/site-packages")
        (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "lm-eval==0.4.13", "accelerate"],
        check=True,
        capture_output=True,
    )
    return python


def write_tasks(bench: Bench) -> Path:
    folder = bench.work / "lm-eval-tasks"
    folder.mkdir(exist_ok=True)
    for name in SETS:
        metrics = ["acc"] if name == "lambada" else ["acc", "acc_norm"]
        task = {
            "task": f"local_{name}",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(bench.shared / f"data/eval/{name}.jsonl")}},
            "test_split": "test",
            "metric_list": [
                {"metric": metric, "aggregation": "mean", "higher_is_better": True} for metric in metrics
            ],
            **(CONTINUATION if name == "lambada" else CHOICES),
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder


def against_lm_eval(bench: Bench, name: str) -> None:
    model, results = hub_model(name, None), bench.work / "lm-eval-results"
    files = [bench.shared / f"data/eval/{name}.jsonl" for name in SETS]
    # AutoTokenizer would replace the rule by which SmolLM2 splits digits. These files make it keep tokenizer.json's.
    (tokenizer := bench.work / "lm-eval-tokenizer").mkdir(exist_ok=True)
    for file, content in load_tokenizer(model).files().items():
        (tokenizer / file).write_bytes(content)
    peer = [
        peer_python(bench),
        "-m",
        "lm_eval",
        "--model",
        "hf",
        "--model_args",
        f"pretrained={model},tokenizer={tokenizer},dtype=float32",
    ]
    peer += [
        "--device",
        "cpu",
        "--include_path",
        write_tasks(bench),
        "--log_samples",
        "--output_path",
        results,
    ]
    peer += ["--tasks", ",".join(f"local_{name}" for name in SETS)]
    offline, seconds = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}, []
    for size in BATCH_SIZES:
        shutil.rmtree(results, ignore_errors=True)
        seconds.append(measure([*peer, "--batch_size", size], offline).seconds)
    ours = measure([LMCORE, "evaluate", model, *files, "--device", "cpu", "--json"], offline)
    scores = json.loads(ours.stdout)["sets"]
    theirs = json.loads(next(results.rglob("results_*.json")).read_text())["results"]

    scorer, largest, same = Scorer(*load_folder(model)), 0.0, True
    for set_name, file in zip(SETS, files, strict=True):
        items = read_items(set_name, list_files([str(file)]).files, EvaluationSet(path=str(file)))
        losses = scorer.answer_losses(items)
        for sample in map(
            json.loads, next(results.rglob(f"samples_local_{set_name}_*")).read_text().splitlines()
        ):
            pairs = zip(losses[sample["doc_id"]], sample["filtered_resps"], strict=True)
            largest = max(
                largest, *(abs(answer.nats.sum() + float(response[0])) for answer, response in pairs)
            )
        for key, their_key in (
            ("accuracy", "acc"),
            ("accuracy_norm", "acc_norm"),
            ("accuracy_standard_error", "acc_stderr"),
        ):
            same &= (
                abs((scores[set_name][key] or 0) - theirs[f"local_{set_name}"].get(f"{their_key},none", 0))
                < 1e-9
            )
    times = " and ".join(f"{taken:.1f}" for taken in seconds)
    row(name, times, f"{ours.seconds:.1f}", f"{ours.seconds / min(seconds):.2f}", f"{largest:.1e}", same)


def one_domain(bench: Bench) -> None:
    """Shakespeare is the domain, and the start of WikiText-2 is general text."""
    folder = bench.work / "domain"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    lines = (bench.shared / "data/wiki/wikitext-2-raw/wikitext-test.txt").read_text().splitlines()
    general = [line.strip() for line in lines if len(line) > 300][:60]
    (folder / "general.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in general))
    recipe = {
        "sources": {"plays": {"path": str(bench.shared / "data/shakespeare"), "separator": "\n\n"}},
        "split": {"validation": 0.02},
        "evaluate": {"general": "general.jsonl"},
        "model": {"path": MODELS["distilgpt2"]},
        "optimizer": {"lr": 1e-4},
        "train": {"steps": 60, "seq_length": 128, "batch_size": 8},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    print("\n" + measure([LMCORE, "run", folder / "recipe.yaml"]).stdout)


def main() -> None:
    bench = Bench(__doc__, CASES)
    header("Model", "lm-eval, seconds", "lmcore, seconds", "Share", "Largest difference", "Same accuracies")
    for case in bench.arguments.only:
        if case in MODELS:
            against_lm_eval(bench, MODELS[case])
    if "domain" in bench.arguments.only:
        one_domain(bench)


if __name__ == "__main__":
    main()
