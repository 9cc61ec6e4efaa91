from support import prepare, write_jsonl, write_recipe


def test_the_report_shows_users_text_as_text_and_says_what_changed(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["<script>alert(1)</script>"])
    recipe = write_recipe(tmp_path, split={"validation": 0})
    first = prepare(recipe)["id"]
    write_jsonl(tmp_path / "data/<b>.jsonl", ["one", "two"])
    prepare(recipe)
    page = (tmp_path / "out/report.html").read_text()
    assert "<script>" not in page and "<b>" not in page
    for expected in (
        "&lt;script&gt;alert(1)",
        "docs: &lt;b&gt;.jsonl",
        f"after {first}",
        "+2 documents, +8 tokens",
    ):
        assert expected in page
