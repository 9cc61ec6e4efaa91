"""Log-likelihoods, against a plain forward pass for each answer and against lm-eval's figures."""

import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lmcore.base.hub import hub_model
from lmcore.documents.items import Question, read_items
from lmcore.evaluation.entries import entry_for
from lmcore.evaluation.scorer import Scorer
from lmcore.evaluation.statistics import score_sets
from lmcore.evaluation.subjects import load_folder
from lmcore.sources.listing import list_files
from lmcore.sources.settings import EvaluationSet
from lmcore.tokenizer.chars import char_tokenizer

from support import PROSE

TOKENIZER = char_tokenizer(sorted(set(PROSE)))
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "vocab_size": TOKENIZER.vocab_size,
    "initializer_range": 0.3,
}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 16}
MODELS = {
    "llama": ATTENTION | {"max_position_embeddings": 48},
    "gpt2": {"num_attention_heads": 2, "max_position_embeddings": 48},
    "mistral": ATTENTION | {"sliding_window": 20, "max_position_embeddings": 48},
    "gemma2": ATTENTION | {"final_logit_softcapping": 2.0, "max_position_embeddings": 48},
    "bloom": {"num_attention_heads": 2},
    "mamba": {},
}
QUESTIONS = [
    Question("The river", (" rises in", " runs down", " rises"), 0),
    Question("In winter, ", (" floods", " a"), 1),
    Question("", (" barley", " barge"), 0),
    Question(PROSE[:30], (" and runs down", " and runs up", " by barge"), 2),  # past the sliding window
    Question(PROSE[:70], (" worked",), 0),  # past the context
]


def build(kind):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **MODELS[kind])).eval()


@torch.no_grad()
def plain_nats(model, ids, count, limit):
    ids = torch.tensor(ids[-limit - 1 :])
    log_probabilities = model(ids[None, :-1]).logits[0].log_softmax(-1)
    return -log_probabilities[torch.arange(len(ids) - 1), ids[1:]][-count:].sum().item()


@pytest.mark.parametrize("kind", MODELS)
def test_answers_that_share_a_pass_score_as_they_do_alone(kind):
    model = build(kind)
    scorer = Scorer(model, TOKENIZER)
    found = [[answer.nats.sum() for answer in answers] for answers in scorer.answer_losses(QUESTIONS)]
    for question, nats in zip(QUESTIONS, found, strict=True):
        start = [] if question.context else [TOKENIZER.end_of_text]
        spaces = len(question.context) - len(question.context.rstrip())
        expected = [
            plain_nats(
                model,
                start + TOKENIZER.encode(question.context + answer),
                len(answer) + spaces,
                scorer.context,
            )
            for answer in question.answers
        ]
        assert nats == pytest.approx(expected, abs=1e-3)
    assert scorer.likelihoods._runs_trees == (kind not in ("bloom", "mamba"))


def test_each_token_of_a_long_text_is_scored_once_and_a_special_token_stays_text():
    model, text = build("llama"), PROSE[:100] + "<|endoftext|>é"
    ids = [TOKENIZER.end_of_text, *TOKENIZER.encode(text, parse_special=False)]
    ends = [*range(49, len(ids), 48), len(ids)]
    nats = sum(
        plain_nats(model, ids[:end], end - start, 48) for start, end in zip([1, *ends], ends, strict=False)
    )
    entries = [entry_for(text)]
    scores = score_sets({}, {"set": entries}, Scorer(model, TOKENIZER).losses(entries))
    assert scores.sets["set"].bits_per_byte == pytest.approx(nats / math.log(2) / 115, rel=1e-5)


def test_a_model_whose_logits_are_not_finite_gets_the_worst_score_and_valid_json():
    model, entries = build("llama"), [entry_for(PROSE)]
    model.lm_head.weight.data.fill_(math.nan)
    scores = score_sets({}, {"set": entries}, Scorer(model, TOKENIZER).losses(entries))
    assert json.loads(scores.model_dump_json())["bits_per_byte"] > 1000


def test_distilgpt2_gives_lm_evals_log_likelihoods(shared):
    """The figures are those of lm-eval 0.4.13 for each file's first item. benchmarks/evaluate.py compares them all."""
    expected = {
        "piqa": [122.1209, 127.2265],
        "hellaswag": [156.2473, 88.9317, 125.0723, 111.2451],
        "lambada": [2.5963],
    }
    scorer = Scorer(*load_folder(hub_model("distilbert/distilgpt2", None)))
    for name, nats in expected.items():
        path = str(shared / f"data/eval/{name}.jsonl")
        first = read_items(name, list_files([path]).files, EvaluationSet(path=path))[0]
        (answers,) = scorer.answer_losses([first])
        assert [answer.nats.sum() for answer in answers] == pytest.approx(nats, abs=1e-3)
