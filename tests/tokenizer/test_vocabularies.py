import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from lmcore import Dataset
from lmcore.base.errors import DamagedError, InputError
from lmcore.tokenizer.settings import RESERVED_TOKENS

from support import prepare, sentences, write_jsonl, write_recipe

AWKWARD = "unseen 𠀀 ñ\r\n\\n\x00\u2028 <0x41> <|endoftext|> <|image_pad|>  end "
KINDS = [{"type": "char"}, {"type": "bpe", "vocab_size": 320}]


def vocab_lines(folder):
    return (folder / "out/dataset/vocab/vocab.txt").read_text().splitlines()


def test_characters_are_ranked_by_frequency_in_training_text_only(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["bbbb\n\n\naa\u2028\\"])
    write_jsonl(tmp_path / "held/a.jsonl", ["zzzzzzzzz"])
    sources = {"docs": {"path": "data"}, "held": {"path": "held", "split": "validation"}}
    summary = prepare(write_recipe(tmp_path, sources=sources, split={"validation": 0}))
    lines = vocab_lines(tmp_path)
    assert lines[:6] == ["b", "\\n", "a", "\\\\", "\\u2028", "<|endoftext|>"]
    assert "z" not in lines
    assert len(lines) == summary["vocab_size"] == 5 + 14 + 256


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind["type"])
def test_a_built_vocabulary_encodes_any_text_as_every_library_does(tmp_path, kind):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(200))
    write_jsonl(tmp_path / "held/a.jsonl", [AWKWARD])
    sources = {"docs": {"path": "data"}, "held": {"path": "held", "split": "validation"}}
    summary = prepare(write_recipe(tmp_path, sources=sources, tokenizer=kind))
    dataset = Dataset.open(tmp_path / "out")
    assert list(dataset.documents(source="held")) == [AWKWARD]

    ids = next(dataset.rows(source="held"))["input_ids"].tolist()
    reference = tokenizers.Tokenizer.from_file(str(tmp_path / "out/dataset/vocab/tokenizer.json"))
    reference.encode_special_tokens = True
    auto = AutoTokenizer.from_pretrained(tmp_path / "out/dataset/vocab")
    assert ids[:-1] == reference.encode(AWKWARD).ids == auto(AWKWARD, split_special_tokens=True)["input_ids"]
    reserved = {reference.token_to_id(token) for token in RESERVED_TOKENS}
    assert len(reserved) == 14
    assert [id for id in ids if id in reserved] == [summary["end_of_text"]] == [auto.eos_token_id]
    assert summary["vocab_size"] == len(auto) == kind.get("vocab_size", len(auto))


def test_an_existing_vocab_txt_keeps_its_ids(tmp_path):
    (tmp_path / "old.txt").write_bytes("\ufeff[PAD]\r\nz\r\n \r\n\\n\r\na\r\n\\\r\n".encode())
    write_jsonl(tmp_path / "data/a.jsonl", ["a z\n\\é"])
    prepare(write_recipe(tmp_path, tokenizer={"type": "char", "path": "old.txt"}))
    dataset = Dataset.open(tmp_path / "out")
    assert next(dataset.rows())["input_ids"][:5].tolist() == [4, 2, 1, 3, 5]
    assert list(dataset.documents()) == ["a z\n\\é"]


def test_our_own_vocab_txt_gives_the_same_dataset(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", [*sentences(20), AWKWARD])
    first = prepare(write_recipe(tmp_path))
    reused = write_recipe(
        tmp_path, output="again", tokenizer={"type": "char", "path": "out/dataset/vocab/vocab.txt"}
    )
    assert prepare(reused)["id"] == first["id"]


@pytest.mark.parametrize(
    ("content", "expected"), [("a\n\nb\n", "line 2"), ("a\nb\na\n", "already on line 1")]
)
def test_an_ambiguous_vocab_txt_is_refused(tmp_path, content, expected):
    (tmp_path / "old.txt").write_text(content)
    write_jsonl(tmp_path / "data/a.jsonl", ["ab"])
    with pytest.raises(InputError, match=expected):
        prepare(write_recipe(tmp_path, tokenizer={"type": "char", "path": "old.txt"}))


def test_the_bpe_sample_is_seeded_and_reaches_a_small_source(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(20_000))
    write_jsonl(tmp_path / "small/a.jsonl", ["床前明月光" * 20])
    sources = {"docs": {"path": "data"}, "small": {"path": "small", "split": "train"}}

    def vocabulary(output, seed):
        tokenizer = {"type": "bpe", "vocab_size": 400, "sample_bytes": 8000, "seed": seed}
        prepare(write_recipe(tmp_path, output=output, sources=sources, tokenizer=tokenizer))
        return Dataset.open(tmp_path / output).tokenizer

    first = vocabulary("a", 0)
    assert first.vocab == vocabulary("b", 0).vocab != vocabulary("c", 1).vocab
    assert len(first.encode("床前明月光")) < 5


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind["type"])
def test_the_vocabulary_is_kept_until_asked_even_without_the_cache(tmp_path, kind):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(100))
    recipe = write_recipe(tmp_path, tokenizer=kind)
    prepare(recipe)
    before = vocab_lines(tmp_path)
    write_jsonl(tmp_path / "data/b.jsonl", [f"床前明月光{n}" for n in range(100)])
    shutil.rmtree(tmp_path / "out/cache")
    health = prepare(recipe)["vocabulary"]
    assert vocab_lines(tmp_path) == before
    assert health["now"]["byte_fallback_share"] > 0.2 > health["at_first"]["byte_fallback_share"]
    prepare(recipe, rebuild_vocab=True)
    assert vocab_lines(tmp_path) != before


def test_a_trial_vocabulary_is_not_silently_used_on_ten_times_the_text(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(10))
    recipe = write_recipe(tmp_path)
    prepare(recipe)
    write_jsonl(tmp_path / "data/b.jsonl", sentences(100, start=10))
    with pytest.raises(InputError, match=r"--rebuild-vocab.*tokenizer.keep"):
        prepare(recipe)
    assert prepare(recipe, "tokenizer.keep=true")["documents"]["kept"] == 110


def test_a_lost_vocabulary_is_never_silently_replaced(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(10))
    recipe = write_recipe(tmp_path)
    prepare(recipe)
    for copy in (tmp_path / "out").rglob("tokenizer.json"):
        copy.write_text("{}")
    with pytest.raises(DamagedError, match="--rebuild-vocab"):
        prepare(recipe)


def test_one_endless_word_does_not_stall_the_bpe(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["床" * 1_000_000])
    prepare(write_recipe(tmp_path, tokenizer={"vocab_size": 400}, split={"validation": 0}))
    assert max(map(len, Dataset.open(tmp_path / "out").tokenizer.vocab)) <= 2048
