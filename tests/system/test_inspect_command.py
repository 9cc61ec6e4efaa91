"""What `lmcore inspect` prints."""

from support import prepare, write_jsonl, write_recipe


def test_inspect_before_and_after_preparing(lmcore, tmp_path):
    write_jsonl(
        tmp_path / "data/\x1b[2J.jsonl", [f"\x1b]0;title\x07\x9b\r[red]{n}" + "é" * 300 for n in range(9)]
    )
    recipe = write_recipe(tmp_path, split={"validation": 0})
    before = lmcore("inspect", recipe).stdout
    assert not (tmp_path / "out").exists()
    summary = prepare(recipe)
    after = lmcore("inspect", "out").stdout
    for shown in (before, after):
        assert shown.replace("\n", "").isprintable()
        assert shown.count("\\x1b]0;title\\x07\\x9b\\r[red]") >= 5
    assert f"end-of-text id {summary['end_of_text']}" in after

    found = lmcore("inspect", "out", "--json")
    assert [len(document["text"]) for document in found["documents"]] == [200] * 5
    assert [(len(w["input"]["ids"]), len(w["target"]["text"])) for w in found["windows"]] == [(20, 80)] * 3
    assert all(w["input"]["ids"][1:] == w["target"]["ids"][:-1] for w in found["windows"])
    fewer = lmcore("inspect", recipe, "--documents", 1, "--chars", 3, "--windows", 0, "--json")
    assert ([document["text"] for document in fewer["documents"]], fewer["windows"]) == (["\x1b]0"], [])
