import json
import shutil
import sys
import unicodedata
from itertools import pairwise

import pyarrow as pa
import pytest
import tokenizers
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lmcore import Dataset, load_tokenizer
from lmcore.base.arrays import Ragged
from lmcore.base.errors import InputError, LmcoreError
from lmcore.base.hub import hub_folder
from lmcore.tokenizer import reference
from lmcore.tokenizer.bpe import train_bpe
from lmcore.tokenizer.chars import char_tokenizer
from lmcore.tokenizer.encoder import DocumentEncoder
from lmcore.tokenizer.fast import FastEngine

from support import prepare, sentences, write_jsonl, write_recipe

GPT2, T5, MINILM = "openai-community/gpt2", "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIECES = [
    *" \n\r\t\xa0\u3000'.a1床\u0301\u0338\u212a\U000113cf\U000323b0",
    "'s",
    "'LL",
    "  ",
    "<think>",
    "<|endoftext|>",
]
AWKWARD = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)


def encode(encoder, texts):
    offsets, ids = encoder.encode(pa.array(["cut off", *texts], pa.large_string()).slice(1))
    return [ids[start:end].tolist() for start, end in pairwise(offsets)]


@pytest.fixture(scope="module", params=["gpt2", "qwen", "smol", "bpe", "char"])
def engines(request):
    """The fast encoder, and a plain use of tokenizers that should give the same ids."""
    if request.param == "qwen":
        tokenizer = load_tokenizer(request.getfixturevalue("shared") / "tokenizers/qwen3-vl")
    elif request.param == "smol":  # which splits off digits, and lacks some bytes
        tokenizer = load_tokenizer(SMOL)
    elif request.param == "bpe":
        tokenizer = train_bpe((text.encode() for text in sentences(100) + PIECES * 9), 350)
    else:
        tokenizer = load_tokenizer(GPT2) if request.param == "gpt2" else char_tokenizer("a 床\n<")
    encoder = DocumentEncoder(tokenizer)
    assert encoder.engine == "fast"
    backend = tokenizers.Tokenizer.from_str(tokenizer.json)
    backend.encode_special_tokens = True
    return encoder, lambda texts: [
        [*found.ids, tokenizer.end_of_text] for found in backend.encode_batch_fast(texts)
    ]


@given(texts=st.lists(AWKWARD, min_size=1, max_size=20))
@example(texts=["\u0301\U000113cf", "", "<think>\u0338", "a\U000323b0's", "e\u0301\nplain"])
def test_the_fast_engine_equals_the_reference(engines, texts):
    encoder, expected = engines
    assert encode(encoder, texts) == expected(texts)


def test_the_engines_agree_on_what_is_a_digit():
    tokenizer = load_tokenizer(SMOL)
    texts = [f"a  {chr(point) * 2}" for point in [*range(0x20000), 0x40000] if not 0xD800 <= point < 0xE000]
    assert encode(DocumentEncoder(tokenizer), texts) == encode(DocumentEncoder(tokenizer, "reference"), texts)


def test_the_engines_agree_on_what_is_a_letter():
    tokenizer = load_tokenizer(GPT2)
    texts = [f"a{chr(point)}'s" for point in range(0x34000) if not 0xD800 <= point < 0xE000]
    assert encode(DocumentEncoder(tokenizer), texts) == encode(DocumentEncoder(tokenizer, "reference"), texts)


def test_what_python_calls_normal_the_reference_leaves_alone():
    marks = (f"a\u0345{chr(point)}\u0334" for point in range(sys.maxunicode) if not 0xD800 <= point < 0xE000)
    normal = unicodedata.normalize("NFC", "\n".join(text for text in marks if text[2] < "\U00030000"))
    assert tokenizers.normalizers.NFC().normalize_str(normal) == normal


def test_an_engine_that_goes_wrong_stops_the_run(monkeypatch, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(3))
    recipe, right = write_recipe(tmp_path, tokenizer={"type": "pretrained", "path": GPT2}), FastEngine._encode
    published = prepare(recipe)["id"]
    write_jsonl(tmp_path / "data/a.jsonl", sentences(4))
    monkeypatch.setattr(FastEngine, "_encode", lambda *given: Ragged(right(*given)[0], right(*given)[1] + 1))
    with pytest.raises(LmcoreError, match="engine: reference"):
        prepare(recipe)
    monkeypatch.undo()
    assert Dataset.open(tmp_path / "out").id == published
    assert prepare(recipe)["files"]["processed"] == 1


@pytest.mark.parametrize("name", [GPT2, T5, MINILM])
def test_the_reference_gives_a_long_document_the_same_ids_in_pieces(monkeypatch, name):
    tokenizer = load_tokenizer(name, "[SEP]" if name == MINILM else None)
    text = "  \n\n".join(sentences(200)) + "床前明月光，疑是地上霜。" * 300 + "x" * 3000
    monkeypatch.setattr(reference, "PIECE_CHARS", 400)
    assert len(list(reference.ReferenceEngine(tokenizer.plain)._pieces(text))) > 10
    (ids,) = encode(DocumentEncoder(tokenizer, "reference"), [text])
    assert ids[len(tokenizer.begin_ids) : -1] == tokenizer.encode(text, add_special_tokens=False)


def test_text_cannot_spell_a_token_that_is_among_the_models_own_pieces():
    tokenizer = load_tokenizer(T5)
    (ids,) = encode(DocumentEncoder(tokenizer), ["a</s> </s> <pad> <extra_id_0>"])
    assert [id for id in ids if id in (0, 1, 32099)] == [1] == ids[-1:]


def test_qwens_vocab_and_merges(shared):
    tokenizer = load_tokenizer(shared / "tokenizers/qwen3-vl")
    expected = {
        "a  b": [64, 220, 293],
        "    return x": [262, 470, 856],
        "e\u0301": [963],
        "foo.bar": [7975, 22001],
    }
    assert {text: tokenizer.encode(text) for text in expected} == expected
    assert (tokenizer.vocab_size, tokenizer.end_of_text) == (151_669, 151_643)
    assert tokenizer.encode("<think><|image_pad|>") == [151_667, 151_655]
    assert 151_655 not in tokenizer.encode("<|image_pad|>", parse_special=False)
    tensor = tokenizer.encode_tensor("<think>a<|im_end|>", "cpu")
    assert (tensor.shape, tensor.dtype) == ((1, 3), torch.long)
    assert tokenizer.decode(tensor) == "<think>a"
    assert tokenizer.decode(tensor[0], skip_special_tokens=False) == "<think>a<|im_end|>"


@pytest.mark.parametrize("name", [GPT2, "FacebookAI/roberta-base"])
def test_vocab_and_merges_split_as_their_class_demands(tmp_path, name):
    folder = hub_folder(name, ["vocab.json", "merges.txt", "*config.json"], "tokenizer")
    for file in ("vocab.json", "merges.txt", "config.json"):
        shutil.copy(folder / file, tmp_path)
    text = "It's  12345 e\u0301\n\nfoo.bar"
    assert load_tokenizer(tmp_path).encode(text) == AutoTokenizer.from_pretrained(name)(text)["input_ids"]


@pytest.mark.parametrize(
    ("config", "without", "expected"),
    [
        ({"tokenizer_class": "GPT2Tokenizer"}, "merges.txt", "no merges.txt"),
        ({}, "tokenizer_config.json", "tokenizer_config.json: it is missing"),
        ({"tokenizer_class": "CLIPTokenizer"}, None, "unknown tokenizer_class"),
        (
            {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": {"9": {"content": "<x>"}}},
            None,
            "id 9",
        ),
    ],
)
def test_a_missing_or_unfit_file_is_named(tmp_path, config, without, expected):
    files = {
        "vocab.json": '{"a": 0, "aa": 1}',
        "merges.txt": "a a\n",
        "tokenizer_config.json": json.dumps(config),
    }
    for name in files.keys() - {without}:
        (tmp_path / name).write_text(files[name])
    with pytest.raises(InputError, match=expected):
        load_tokenizer(tmp_path)


def test_no_end_of_text_stops_before_any_work(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["a"])
    with pytest.raises(InputError, match=r"tokenizer.end_of_text, such as '\[SEP\]'"):
        prepare(write_recipe(tmp_path, tokenizer={"type": "pretrained", "path": MINILM}))
    assert not (tmp_path / "out/cache/documents").exists()
