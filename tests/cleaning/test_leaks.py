import pytest

from support import PROSE, sentences, write_jsonl, write_rows


def test_training_documents_that_quote_an_evaluation_file_go(clean, tmp_path):
    question, poem = PROSE.replace("\n", " ")[:130], "床前明月光，疑是地上霜。举头望明月，低头思故乡。"
    write_rows(tmp_path / "evaluation.jsonl", [{"question": question, "answer": 3}, {"choices": [poem]}])
    texts = [
        f"Quiz: {question.upper().replace('.', ';')} Answer below",
        PROSE[:55],
        f"李白：{poem}",
        *sentences(2),
    ]
    write_jsonl(tmp_path / "data/a.jsonl", texts)
    write_jsonl(tmp_path / "held/a.jsonl", [poem])
    sources = {"docs": {"path": "data"}, "held": {"path": "held", "split": "validation"}}
    assert clean({"decontaminate": "evaluation.jsonl"}, sources=sources) == (
        [PROSE[:55], *sentences(2), poem],
        {"contaminated": 2},
    )
    write_rows(tmp_path / "evaluation.jsonl", [{"question": question}])
    assert clean({"decontaminate": "evaluation.jsonl"}, sources=sources)[1] == {"contaminated": 1}


def test_the_first_row_of_an_evaluation_table_with_no_header_counts(clean, tmp_path):
    question = PROSE.replace("\n", " ")[:118]
    (tmp_path / "evaluation.csv").write_text(f"{question},A\nAnother,B\n")
    write_jsonl(tmp_path / "data/a.jsonl", [PROSE, "other"])
    assert clean({"decontaminate": "evaluation.csv"})[0] == ["other"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("e.jsonl", '{"question": "Who first climbed the Matterhorn?"}\n{"question": "Yes or no?"}\n'),
        (
            "e.jsonl",
            '{"id": "q1", "question": "Who first climbed the Matterhorn?", "choices": ["Yes or no"]}\n',
        ),
        (
            "e.jsonl",
            '{"question": "Who first climbed the Matterhorn?", "a": "Edward Whymper did, with six others."}',
        ),
        ("e.csv", "Yes or no?,A\nWho first climbed the Matterhorn?,B\n"),
        ("e.txt", "Yes or no?\nWho first climbed the Matterhorn?\n"),
    ],
)
def test_a_short_evaluation_item_is_matched_whole(clean, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    innocent = ["Who first climbed the Eiger?", "They asked, yes or no?"]
    write_jsonl(
        tmp_path / "data/a.jsonl", ["Quiz: WHO first climbed the Matterhorn - do you know?", *innocent]
    )
    assert clean({"decontaminate": name}) == (innocent, {"contaminated": 1})
