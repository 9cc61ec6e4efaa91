"""What makes a step fast must not change what it computes: compiling, attention by products, and bfloat16."""

import copy

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from lmcore import build_optimizer
from lmcore.models.experts import autocast_experts
from lmcore.recipe import load_recipe
from lmcore.training import attention, speed
from lmcore.training.muon import orthogonalize

from support import prepare, sentences, train_recipe, write_jsonl, write_recipe

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}


@pytest.fixture
def train(tmp_path):
    # Some batches have a boundary between documents, and others have none.
    write_jsonl(tmp_path / "data/a.jsonl", [" ".join(sentences(9, start=9 * n)) for n in range(12)])
    settings = {"steps": 8, "seq_length": 24, "batch_size": 4, "eval_every": 3, "device": "cpu"}
    split = {"validation": 0.1, "by": "tail"}
    recipe = write_recipe(tmp_path, model=SIZES, train=settings, split=split, optimizer={"lr": 0.01})

    def train(*overrides, output="out"):
        overrides, events = [*overrides, f"output={output}"], []
        prepare(recipe, *overrides)
        train_recipe(load_recipe(recipe, overrides=overrides), events.append)
        return events

    torch.compiler.reset()
    counters.clear()
    yield train
    torch.compiler.reset()


def losses(events):
    return [event.loss for event in events if event.event == "step"]


def count_graphs(monkeypatch):
    """Return the compiler's backend, and a list that grows whenever a compiled graph runs."""
    backend, compile, calls = CompileCounterWithBackend("eager"), torch.compile, []

    def counting(graph, inputs):
        compiled = backend(graph, inputs)
        return lambda *arguments: calls.append(1) or compiled(*arguments)

    monkeypatch.setattr(torch, "compile", lambda function, **how: compile(function, backend=counting, **how))
    return backend, calls


@pytest.mark.parametrize(
    ("override", "shapes"),
    [
        ("train.precision=bfloat16", 1),
        ("train.gradient_checkpointing=true", 1),
        ("train.micro_batch_size=3", 2),
        ("train.isolate_documents=false", 1),
    ],
)
def test_all_blocks_are_one_graph_that_is_never_compiled_again(train, monkeypatch, override, shapes):
    backend, calls = count_graphs(monkeypatch)
    events = train("train.compile=true", override)
    assert not [event.text for event in events if event.event == "note"]
    assert not counters["graph_break"]
    assert backend.frame_count == 2 * shapes  # a block, and the loss
    assert len(calls) == (3 + 1) * shapes * (8 + 1)  # so no pass of any step ran uncompiled
    if "isolate" in override:  # a mask would rule out a GPU's flash kernel
        (call,) = (node for node in backend.graphs[0].graph.nodes if "dot_product" in str(node.target))
        assert (call.kwargs["attn_mask"], call.kwargs["is_causal"]) == (None, True)


def test_an_attention_with_two_kinds_of_mask_has_both_compiled_first(train, monkeypatch):
    """As flex attention has on a GPU."""
    monkeypatch.setattr("lmcore.training.assembling.use_own_attention", lambda model: None)
    backend, calls = count_graphs(monkeypatch)
    train("train.compile=true")
    assert backend.frame_count == 2 + 1
    assert len(calls) == (3 + 1) * (8 + 2)


def test_compiled_losses_are_the_plain_ones_and_a_missing_compiler_is_a_note(train):
    plain = losses(train(output="plain"))
    broken = {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    with torch._inductor.config.patch(broken):
        events = train("train.compile=true", output="without")
    assert any("Compiling" in event.text for event in events if event.event == "note")
    assert losses(events) == plain
    events = train("train.compile=true")
    assert not [event.text for event in events if event.event == "note"]
    assert losses(events) == pytest.approx(plain, abs=1e-4)


def small_model(kind, **keys):
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 50, "intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, **sizes | keys)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("kind", "keys"), [("qwen3", {}), ("mistral", {"sliding_window": 5}), ("gpt2", {})])
def test_attention_by_products_equals_torchs(monkeypatch, kind, keys, packed):
    model = small_model(kind, initializer_range=0.15, **keys)
    inputs = {"input_ids": torch.randint(50, (2, 20)), "use_cache": False}
    inputs["position_ids"] = (torch.arange(20) % (8 if packed else 20)).expand(2, -1)
    expected = model(**inputs).logits
    attention.use_own_attention(model)
    monkeypatch.setattr(attention, "sdpa_attention_forward", None)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(**inputs).logits.float(), expected, atol=0.1, rtol=0)


def test_experts_multiply_in_bfloat16_and_get_float32_gradients():
    autocast_experts("cpu")
    experts = torch.randn(2, 16, 16, requires_grad=True)
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    with torch.autocast("cpu", torch.bfloat16):
        product = torch.nn.functional.grouped_mm(torch.ones(16, 16), experts, offs=offsets)
    product.backward(torch.ones_like(product))
    assert product.dtype == torch.bfloat16
    torch.testing.assert_close(experts.grad, torch.full_like(experts, 8))


def test_muon_takes_each_expert_as_a_matrix():
    model = small_model("qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=48)
    before = copy.deepcopy(model.model.layers[0].mlp.experts.down_proj)
    weight = model.model.layers[0].mlp.experts.down_proj
    weight.grad = torch.randn_like(weight)
    build_optimizer(model, {"optimizer": {"type": "muon", "lr": 0.1, "weight_decay": 0}}).step()
    for expert in range(3):
        expected = 0.1 * 0.2 * 48**0.5 * orthogonalize(weight.grad[expert][None])[0]
        torch.testing.assert_close(before[expert] - weight[expert], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "peak"), [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12)])
def test_a_listed_gpu_has_its_published_peak(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert speed.peak_flops(torch.device("cuda")) == peak
