"""A saved model works where it is taken."""

import hashlib
import json
import os
import resource
import shutil
import signal
import stat
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import peft
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from lmcore import Dataset
from lmcore.base.errors import DamagedError, InputError, LmcoreError
from lmcore.base.hashing import digest
from lmcore.recipe import load_recipe
from lmcore.tokenizer.chars import char_tokenizer

from support import TINY_MODEL, prepare, sentences, train_recipe, write_jsonl, write_picture, write_recipe

NAME = "acme/tiny"
NIGHTLY = ("train.lora.rank=4", "train.init_from=latest")


class Killed(BaseException):
    pass


def write_base(folder, seed=0, missing_rows=0, extra_tokens=()):
    """A chat model, whose turns end in another token than its documents."""
    tokenizer = char_tokenizer(list("Document 0123456789"))
    tokenizer.backend.add_tokens(list(extra_tokens))
    tokenizer.config["eos_token"] = "<|im_end|>"
    sizes = TINY_MODEL | {"intermediate_size": 32, "vocab_size": tokenizer.vocab_size - missing_rows}
    config = AutoConfig.for_model("llama", **sizes, eos_token_id=tokenizer.token_id("<|im_end|>"))
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def train(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(30))
    settings = {"steps": 2, "seq_length": 24, "batch_size": 4, "checkpoint_every": 1, "device": "cpu"}
    keys = {"train": settings, "split": {"validation": 0}, "optimizer": {"lr": 0.02}}
    recipe = write_recipe(tmp_path, model=TINY_MODEL, **keys)

    def train(*overrides, base=None, new_data=False, killed_at=None, watch=lambda event: None):
        def report(event):
            watch(event)
            if event["event"] == "step" and event["step"] == killed_at:
                raise Killed

        if new_data:
            number = len(list((tmp_path / "data").iterdir()))
            write_jsonl(tmp_path / f"data/{number}.jsonl", sentences(3, start=100 * number))
        if base:
            overrides = (f"model.path={base}", "tokenizer=null", *overrides)
        prepare(recipe, *overrides)
        try:
            return train_recipe(load_recipe(recipe, overrides=overrides), report)
        except Killed:
            return None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmcore.training.metrics.plot", lambda rows: b"")  # which takes longer than these runs
        yield train


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as it takes to download the one repository."""

    def do_GET(self):
        hub, parts = self.server, urlsplit(self.path).path.split("/")
        if hub.down:
            self.send_error(503)
            return
        revision = next((part for part in parts if part in hub.commits), hub.main)
        files = hub.commits[revision]
        if "tree" in parts:
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps(rows).encode()
        elif parts[1] == "api":
            body = json.dumps(
                {"id": NAME, "sha": revision, "siblings": [{"rfilename": f} for f in files]}
            ).encode()
        else:
            body = files.get(parts[-1])
            hub.asked_for.add(parts[-1])
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", revision)
        self.send_header("Content-Length", len(body or b""))
        self.send_header(
            *(("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound"))
        )
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def push(folder):
        server.main = hashlib.sha1(str(len(server.commits)).encode()).hexdigest()
        server.commits[server.main] = {file.name: file.read_bytes() for file in folder.iterdir()}
        return server.main

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits, server.asked_for, server.down, server.push = {}, set(), False, push
    push(write_base(tmp_path / "first"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    yield server
    server.shutdown()
    server.server_close()


def read_json(*path):
    return json.loads(Path(*path).read_text())


def weights(result):
    return load_file(f"{result['model']}/model.safetensors")


def check_adapter_fits(result, base):
    adapted = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), f"{result['model']}/adapter"
    )
    merged = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(
        {name: merged[name] for name in weights(result)}, weights(result), rtol=0, atol=1e-5
    )


def as_released(run):
    """Give a run's folder the record and id that release 0.1.0 would have."""
    record = read_json(run, "run.json")
    for holder, key in ((record["settings"], "revision"), (record, "format"), (record, "weights")):
        holder.pop(key, None)
    record["id"] = digest(record["dataset"], record["settings"])[:12]
    Path(run, "run.json").write_text(json.dumps(record))
    return Path(run).rename(Path(run).with_name(record["id"])).name


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_modes_follow_the_umask(train, umask):
    earlier = os.umask(umask)
    try:
        run = Path(train("train.lora=true")["path"])
    finally:
        os.umask(earlier)
    assert (run / "model/adapter/adapter_model.safetensors").exists()
    for path in [run, *run.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path


def test_an_adapter_names_the_hub_model_and_its_revision(train, hub, tmp_path):
    revision = hub.main
    train(*NIGHTLY, base=NAME)
    hub.push(write_base(tmp_path / "second", seed=1))
    result = train(*NIGHTLY, base=NAME, new_data=True)
    config = read_json(result["model"], "adapter/adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, revision)
    assert read_json(result["path"], "run.json")["settings"]["revision"] == revision
    files = [path for path in Path(result["model"]).rglob("*") if path.is_file()]
    assert [path for path in files if str(tmp_path).encode() in path.read_bytes()] == []
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(f"{result['model']}/adapter")
    merged, ids = AutoModelForCausalLM.from_pretrained(result["model"]), torch.arange(9)[None]
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits)
    assert train(*NIGHTLY, base=NAME)["already_finished"]


def test_an_adapter_does_not_count_as_parameters(train):
    result = train("train.lora=true")
    assert result["parameters"] == AutoModelForCausalLM.from_pretrained(result["model"]).num_parameters()


def test_every_nights_adapter_fits_the_base(train, tmp_path):
    base = write_base(tmp_path / "base")
    nights = [
        ([], 4),
        ([], 4),
        (["train.lora.rank=6", "train.lora.alpha=5", "train.lora.modules=q_proj"], 6),
        (["train.lora.rank=2", "train.lora.modules=mlp"], 6),
        ([], 6),
    ]
    for changes, rank in nights:
        result = train(*NIGHTLY, *changes, base=base, new_data=True)
        check_adapter_fits(result, base)
        config = read_json(result["model"], "adapter/adapter_config.json")
        assert (config["r"], config["base_model_name_or_path"]) == (rank, str(base))
    still = train(*NIGHTLY, "optimizer.lr=1e-12", base=base, new_data=True)
    torch.testing.assert_close(weights(still), weights(result), rtol=0, atol=1e-6)


def test_a_second_night_with_lora_resumes_bit_for_bit(train, tmp_path):
    base = write_base(tmp_path / "base")
    train(*NIGHTLY, base=base)
    unbroken = train(*NIGHTLY, base=base, new_data=True)
    expected = weights(unbroken)
    shutil.rmtree(unbroken["model"])
    Path(unbroken["path"], "checkpoints/step-00000002.pt").unlink()
    resumed = train(*NIGHTLY, base=base)
    assert resumed["resumed_from"] == 1
    torch.testing.assert_close(weights(resumed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("lost", ["run.json", "model/adapter/adapter_model.safetensors"])
def test_a_second_night_that_lost_a_file_is_saved_as_it_was(train, tmp_path, lost):
    base = write_base(tmp_path / "base")
    first = train(*NIGHTLY, base=base)
    second = train(*NIGHTLY, base=base, new_data=True)
    expected = weights(second)
    Path(second["path"], lost).unlink()
    (tmp_path / "out/model").unlink()
    (tmp_path / "out/model").symlink_to(f"runs/{first['id']}/model")
    again = train(*NIGHTLY, base=base)
    torch.testing.assert_close(weights(again), expected, rtol=0, atol=0)
    check_adapter_fits(again, base)


def test_adapters_of_release_0_1_0_which_each_fit_their_parent_are_added_up(train, tmp_path):
    base = start = write_base(tmp_path / "base")
    for _ in range(2):
        result = train(*NIGHTLY, base=base, new_data=True)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        wrapper = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(start), config)
        wrapper.save_pretrained(f"{result['model']}/adapter")
        wrapper.merge_and_unload().save_pretrained(start := result["model"])
        as_released(result["path"])
    check_adapter_fits(train(*NIGHTLY, base=base, new_data=True), base)


def test_no_adapter_is_saved_on_top_of_a_fully_trained_parent(train, tmp_path):
    base, events = write_base(tmp_path / "base"), []
    parent = train("train.init_from=latest", base=base)
    result = train(*NIGHTLY, base=base, new_data=True, watch=events.append)
    assert result["started_from"] == parent["id"]
    assert not Path(result["model"], "adapter").exists()
    assert any("no adapter can fit model.path" in event.get("text", "") for event in events)


def test_a_hub_names_revision_is_recorded_and_pinned(train, hub, tmp_path):
    first, unbroken = hub.main, train("train.lora=true", "output=unbroken", base=NAME)
    train("train.lora=true", base=NAME, killed_at=1)
    second = hub.push(write_base(tmp_path / "second", seed=1))
    resumed = train("train.lora=true", base=NAME)
    assert (resumed["id"], resumed["resumed_from"]) == (unbroken["id"], 1)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    newer = train("train.lora=true", base=NAME)
    assert newer["id"] != resumed["id"]
    check_adapter_fits(newer, tmp_path / "second")
    revisions = [read_json(run["path"], "run.json")["settings"]["revision"] for run in (resumed, newer)]
    assert revisions == [first, second]


def test_with_the_hub_down_the_cache_serves(train, hub, tmp_path):
    first = train("train.lora=true", base=NAME)
    hub.push(write_base(tmp_path / "second", seed=1))
    AutoConfig.from_pretrained(NAME)  # the cache now knows a revision whose weights it lacks
    hub.down = True
    assert train("train.lora=true", base=NAME) == first | {"already_finished": True}
    check_adapter_fits(train("train.lora=true", base=NAME, new_data=True), tmp_path / "first")


def test_runs_of_release_0_1_0_on_a_hub_name_are_recognised(train, hub, tmp_path):
    finished = as_released(train(base=NAME)["path"])
    again = train(base=NAME)
    assert (again["id"], again["already_finished"]) == (finished, True)
    train("train.lora=true", base=NAME, killed_at=1)
    (interrupted,) = [as_released(run) for run in tmp_path.glob("out/runs/*") if run.name != finished]
    resumed = train("train.lora=true", base=NAME)
    assert (resumed["id"], resumed["resumed_from"]) == (interrupted, 1)
    assert train("train.lora=true", base=NAME)["already_finished"]


def test_pickled_weights_are_fetched_only_if_there_are_no_others_and_run_no_code(train, hub, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    base = tmp_path / "first"
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    hub.push(base)
    both = train(base=NAME)
    assert "pytorch_model.bin" not in hub.asked_for
    (base / "model.safetensors").unlink()
    hub.push(base)
    pickled = train(base=NAME)
    assert not pickled["already_finished"]
    torch.testing.assert_close(weights(pickled), weights(both))
    torch.save({"lm_head.weight": Hostile()}, base / "pytorch_model.bin")
    hub.push(base)
    with pytest.raises(InputError, match="cannot load"):
        train(base=NAME)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["chat", "vision"])
def test_generate_stops_at_the_end_of_a_document_and_of_a_turn(train, tmp_path, kind):
    if kind == "chat":
        folder = train(base=write_base(tmp_path / "base"))["model"]
        model = AutoModelForCausalLM.from_pretrained(folder)
    else:
        write_picture(tmp_path / "pictures/1.png", 1).with_suffix(".txt").write_text("a picture")
        folder = train("vision.path=pictures", "vision.size=32")["model"]
        model = AutoModelForImageTextToText.from_pretrained(folder)
    for end in AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]):
        written = model.generate(torch.tensor([[1, 2]]), max_new_tokens=5, sequence_bias=[[[end], 1e3]])
        assert written.tolist() == [[1, 2, end]]


def test_a_base_whose_generation_settings_disagree_is_still_saved(train, tmp_path):
    base = write_base(tmp_path / "base")
    (base / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')
    assert read_json(train(base=base)["model"], "generation_config.json")["temperature"] == 0.6


@pytest.mark.parametrize("vocabulary", ["char", "bpe"])
def test_auto_tokenizer_gives_the_ids_trained_on(train, tmp_path, vocabulary):
    folder = train("model.type=qwen2", f"tokenizer.type={vocabulary}")["model"]
    ours, texts = Dataset.open(tmp_path / "out").tokenizer, [*sentences(30), "e\u0301 床\n\n 1234"]
    for options in ({}, {"trust_remote_code": False}):
        theirs = AutoTokenizer.from_pretrained(folder, **options)
        assert theirs(texts)["input_ids"] == [ours.encode(text) for text in texts]
        assert (theirs.decode(ours.encode(texts[-1])), len(theirs)) == (texts[-1], ours.vocab_size)


def test_a_base_with_too_few_embeddings_grows_or_is_refused_first(train, tmp_path):
    base = write_base(tmp_path / "base", missing_rows=2, extra_tokens=["says", "make"])
    with pytest.raises(InputError, match="none for 'make', 'says'"):
        train("train.lora=true", base=base)
    folder = train(base=base)["model"]
    inputs = AutoTokenizer.from_pretrained(folder)("says make", return_tensors="pt")
    logits = AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits
    assert logits.shape[-1] == Dataset.open(tmp_path / "out").tokenizer.vocab_size


@pytest.mark.parametrize("kind", ["llama4_text", "jamba", "bart"])
def test_unusual_types_train_and_generate(train, kind):
    result = train(f"model.type={kind}", "train.isolate_documents=false")
    model = AutoModelForCausalLM.from_pretrained(result["model"])
    assert model.generate(torch.tensor([[1, 2]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


@pytest.mark.parametrize("loss", ["deleted", "cut short", "no checkpoints either", "tokenizer"])
def test_a_finished_run_that_lost_its_weights_saves_them_again(train, loss):
    first = train()
    file = Path(first["model"], "tokenizer.json" if loss == "tokenizer" else "model.safetensors")
    content = file.read_bytes()
    file.unlink()
    if loss == "cut short":
        file.write_bytes(content[:-9])
    if loss == "no checkpoints either":
        shutil.rmtree(Path(first["path"], "checkpoints"))
    again = train()
    assert (again["id"], again["already_finished"], file.read_bytes()) == (first["id"], False, content)
    assert again["resumed_from"] == (None if loss == "no checkpoints either" else 2)


def test_a_parent_that_lost_its_weights_is_no_reason_to_start_afresh(train):
    first = train("train.init_from=latest")
    shutil.rmtree(Path(first["path"], "checkpoints"))
    shutil.rmtree(first["model"])
    with pytest.raises(DamagedError, match="missing or cut short"):
        train("train.init_from=latest", new_data=True)


def test_a_full_disk_at_the_last_save_is_explained(train):
    def fill_disk(event):
        if event.get("step") == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(LmcoreError, match="is full"):
            train(watch=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert train()["resumed_from"] == 2
