"""Chat sources, from files to a dataset."""

import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.commands.find import find
from lmcore.commands.init.drafting import write_starter
from lmcore.commands.inspection import Amounts, inspect_dataset
from lmcore.dataset.marked import marked_samples
from lmcore.preparation.chats import ChatJob
from lmcore.recipe import load_recipe

from support import examples_of, plan, prepare, record_jobs, write_recipe, write_rows


def chat(*texts):
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    }


def recipe_for(folder, source=(), **keys):
    sources = {"docs": {"path": "data", "kind": "chat", **dict(source)}}
    tokenizer = {"type": "bpe", "vocab_size": 300}
    return write_recipe(
        folder, **{"sources": sources, "tokenizer": tokenizer, "split": {"validation": 0}} | keys
    )


def prepared(folder, rows, source=(), **keys):
    write_rows(folder / "data/chats.jsonl", rows)
    return prepare(recipe_for(folder, source, **keys))


def shown(folder, split=None):
    """Return each sample's text, with brackets around what is trained."""
    samples = marked_samples(Dataset.open(folder / "out"), "docs", 1000, split)
    return ["".join(f"[{p.text}]" if p.trained else p.text for p in sample.pieces) for sample in samples]


EXPECTED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[Yo<|im_end|>]\n"


@pytest.mark.parametrize(
    "row",
    [
        chat("Hi", "Yo"),
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        {"instruction": "Hi", "input": "", "output": "Yo"},
        chat("Hi") | {"completion": "Yo"},
        {
            "prompt": json.dumps(chat("Hi")["messages"]),
            "completion": '[{"role": "assistant", "content": "Yo"}]',
        },
        {"Prompt": "Hi", "Completion": "Yo"},
        {"prompt": chat("Hi")["messages"], "completion": [{"role": "assistant", "content": "Yo"}]},
        chat([{"type": "text", "text": "Hi"}], [{"type": "text", "text": "Yo"}]),
    ],
)
def test_each_form_gives_the_same_sample(tmp_path, row):
    prepared(tmp_path, [row])
    assert shown(tmp_path) == [EXPECTED]


def test_tables_give_the_same_sample(tmp_path):
    (tmp_path / "data").mkdir()
    pq.write_table(pa.Table.from_pylist([chat("Hi", "Yo")]), tmp_path / "data/a.parquet")
    with (tmp_path / "data/b.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], ["Hi", "Yo"]])
    with (tmp_path / "data/c.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(chat("Hi", "Yo")["messages"])]])
    prepare(recipe_for(tmp_path))
    assert shown(tmp_path) == [EXPECTED] * 3


def test_a_greeting_is_not_trained_on(tmp_path):
    prepared(
        tmp_path, [{"messages": [{"role": "assistant", "content": "Hey"}, *chat("Hi", "Yo")["messages"]]}]
    )
    assert shown(tmp_path) == [f"<|im_start|>assistant\nHey<|im_end|>\n{EXPECTED}"]


def test_a_kept_field_does_not_replace_a_column(tmp_path):
    prepared(tmp_path, [chat("Hi", "Yo") | {"tokens": 9999}], {"keep": "tokens"})
    (row,) = pq.read_table(tmp_path / "out/dataset/chat/train").to_pylist()
    assert (row["tokens"], row["record_tokens"]) == (len(row["input_ids"]), 9999)


@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        ({"instruction": "Be brief.", "question": "Why?", "answer": "So."}, "Be brief.\n\nWhy?", "So."),
        ({"prompt": "Q: Why?", "question": "Why?", "answer": "So."}, "Q: Why?", "So."),
        ({"prompt": "Why?", "output": {"a": 1}}, "Why?", '{"a": 1}'),
        (
            {"prompt": "Why?", "output": '[{"role": "user", "content": "x"}]'},
            "Why?",
            '[{"role": "user", "content": "x"}]',
        ),
    ],
)
def test_no_part_of_a_question_or_answer_is_lost(tmp_path, row, question, answer):
    prepared(tmp_path, [row])
    assert shown(tmp_path) == [EXPECTED.replace("Hi", question).replace("Yo", answer)]


def test_a_misspelt_column_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"columns\.system: no record has the field 'sytem'"):
        prepared(tmp_path, [chat("Hi", "Yo") | {"sys": "S"}], {"columns": {"system": "sytem"}})


def test_columns_names_other_fields(tmp_path):
    prepared(tmp_path, [{"q": "Hi", "a": "Yo"}], {"columns": {"prompt": "q", "completion": "a"}})
    assert shown(tmp_path) == [EXPECTED]


def test_the_real_files_keep_their_tools(tmp_path, shared):
    summary = prepare(recipe_for(tmp_path, {"path": shared / "data/chat", "max_length": 100_000}))
    assert summary["documents"]["kept"] == summary["documents"]["read"] == 197
    for name in ("openai_functions.jsonl", "openai_tool_calls.jsonl", "sharegpt_tools.json"):
        samples = marked_samples(Dataset.open(tmp_path / "out"), "docs", 1000)
        pieces = [piece for sample in samples if sample.path == name for piece in sample.pieces]
        assert any(
            piece.trained and re.search(r'<tool_call>.*"arguments": \{', piece.text) for piece in pieces
        )


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat("Hi"), "has no answer"),
        (chat("Hi", ""), "has no text"),
        ({"messages": [{"role": "narrator", "content": "Hi"}]}, "the role"),
        ({"prompt": chat("Hi")["messages"], "context": "More", "completion": "Yo"}, "has no place"),
        (chat("Hi", "Yo") | {"image": "a.png"}, "takes only text"),
        (chat("Hi", "\ud83d"), "half of a character"),
        ({"text": "Hi"}, "no `messages`"),
    ],
)
def test_a_bad_conversation_is_a_broken_record(tmp_path, row, reason):
    rows = [*[chat("Hi", "Yo")] * 200, row]
    with pytest.raises(InputError, match=rf"chats\.jsonl, line 201.*{reason}"):
        prepared(tmp_path, rows)
    assert prepared(tmp_path, rows, bad_records="skip")["documents"]["dropped"] == {
        "bad_record": 1,
        "empty": 0,
    }


def test_a_long_conversation_ends_at_a_whole_turn_or_is_dropped(tmp_path):
    long = " ".join(map(str, range(200)))
    summary = prepared(tmp_path, [chat("Hi", "Yo", "More", long), chat("All", long)], {"max_length": 60})
    assert shown(tmp_path) == [EXPECTED]
    assert (summary["documents"]["cut"], summary["documents"]["dropped"]) == (1, {"too_long": 1, "empty": 0})
    assert [example["line"] for example in examples_of(tmp_path, "too_long")] == [2]


def test_conversations_with_one_first_question_share_a_split(tmp_path):
    rows = [chat(f"Question {n % 40}", f"Answer {n}") for n in range(200)]
    prepared(tmp_path, rows, split={"validation": 0.3})
    train, held = (
        {one.split("<|im_end|>")[0] for one in shown(tmp_path, s)} for s in ("train", "validation")
    )
    assert train and held and not train & held


def test_chats_are_cleaned_as_text_is(tmp_path):
    leak = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
    write_rows(tmp_path / "set.jsonl", [{"text": leak}])
    rows = [chat("Hi", "Yo"), chat("Hi", "Yo"), chat("Count", leak), chat("Mail?", "Use ann@firm.org")]
    clean = {"dedup": "exact", "pii": ["email"]}
    summary = prepared(tmp_path, rows, clean=clean, evaluate={"set": {"path": "set.jsonl"}})
    assert summary["documents"]["dropped"] == {"contaminated": 1, "duplicate": 1, "empty": 0}
    assert len(shown(tmp_path)) == 2
    assert "ann@" not in "".join(shown(tmp_path))


def test_chats_are_rendered_again_only_after_a_change(tmp_path, monkeypatch):
    tokenizer = {"type": "bpe", "vocab_size": 300, "keep": True}
    prepared(tmp_path, [chat("Hi", "Yo")], tokenizer=tokenizer)
    jobs = record_jobs(monkeypatch, ChatJob)
    prepare(tmp_path / "recipe.yaml")
    assert not jobs
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    plan(load_recipe(recipe_for(tmp_path, tokenizer=tokenizer | {"chat_template": "t.jinja"})))
    assert not jobs
    prepare(tmp_path / "recipe.yaml")
    assert shown(tmp_path) == ["Hi<|im_end|>[Yo<|im_end|>]"]


def test_inspect_find_and_the_report_show_chats(tmp_path):
    prepared(tmp_path, [chat("Hi", "Yo"), chat("Where?", "Under <b>the</b> stairs")])
    pieces = inspect_dataset(Dataset.open(tmp_path / "out"), Amounts()).chats[0].pieces
    assert [piece.text for piece in pieces if piece.trained] == ["Yo<|im_end|>"]
    assert "chats.jsonl" in str(find(str(tmp_path / "out"), "the</b> stairs"))
    assert "<mark>Yo&lt;|im_end|&gt;</mark>" in (tmp_path / "out/report.html").read_text()


def test_init_asks_for_a_model(tmp_path):
    write_rows(tmp_path / "data/chats.jsonl", [{"instruction": "Hi", "output": "Yo"}])
    with pytest.raises(InputError, match=r"--model NAME.*SmolLM2"):
        write_starter(str(tmp_path / "data"), tmp_path / "recipe.yaml")
    (tmp_path / "data/notes.txt").write_text("Some notes.")
    (left_out,) = write_starter(str(tmp_path / "data"), tmp_path / "recipe.yaml").left_out
    assert "chats.jsonl: it holds conversations" in left_out


@pytest.mark.parametrize(("layers", "needs_lora"), [(1, False), (400, True)])
def test_init_uses_lora_where_memory_asks_for_it(tmp_path, layers, needs_lora):
    write_rows(tmp_path / "data/chats.jsonl", [chat("Hi", "Yo")])
    write_rows(tmp_path / "data/notes.jsonl", [{"text": "Some notes about the day."}])
    config = {"model_type": "llama", "hidden_size": 16384 if needs_lora else 64, "num_hidden_layers": layers}
    write_rows(tmp_path / "base/config.json", [config])
    write_starter(str(tmp_path / "data"), tmp_path / "recipe.yaml", model=str(tmp_path / "base"))
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert sorted(source.kind for source in recipe.sources.values()) == ["chat", "text"]
    assert (recipe.model.path, bool(recipe.train.lora)) == (str(tmp_path / "base"), needs_lora)
