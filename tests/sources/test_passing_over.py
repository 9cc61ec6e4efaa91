"""What is passed over in a team's folder, and why."""

import subprocess

import pytest

from lmcore.errors import InputError
from lmcore.sources.listing import list_files

from support import prepare_folder, texts_by_path, why_passed_over, write_files


def listed(path):
    return [file.name for file in list_files([str(path)]).files]


def test_what_git_ignores_is_what_is_passed_over(tmp_path):
    names = [
        "a.txt",
        "a.log",
        "keep.log",
        "forced.log",
        "top.txt",
        "build/a.txt",
        "dist/forced.txt",
        "dist/b.txt",
        "local.txt",
        "sub/top.txt",
        "sub/a.log",
        "sub/b.gen",
        "sub/build/c.txt",
        "other/b.gen",
        "docs/x/y/tmp.md",
        "#hash.txt",
    ]
    repo = tmp_path / "repo"
    write_files(repo, dict.fromkeys(names, "text"))
    rules = (
        "\ufeff*.log\r\n!keep.log\n/top.txt\nbuild/\ndist\n!build/a.txt\ndocs/**/tmp.md\n#hash.txt\nbad\\\n"
    )
    write_files(repo, {".gitignore": rules, "sub/.gitignore": "!a.log\n*.gen\n"})
    assert listed(tmp_path) == [f"repo/{name}" for name in sorted(names)], "this is no checkout yet"

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=repo, text=True).split()

    git("init", "--quiet")
    write_files(repo, {".git/info/exclude": "local.txt\n"})
    git("add", "--force", "forced.log", "dist/forced.txt")
    seen_by_git = git("ls-files", "--cached", "--others", "--exclude-standard")
    assert listed(repo) == sorted(name for name in seen_by_git if ".gitignore" not in name)
    assert listed(tmp_path) == [f"repo/{name}" for name in listed(repo)]
    assert list_files([str(repo)]).passed_over[str(repo / "build")] == "ignored by git"
    assert listed(repo / "build") == ["a.txt"], "a checkout above the path has no say"


def test_keys_binaries_and_bundles(tmp_path):
    key = "-----BEGIN RSA PRIVATE KEY-----\n" + "QUJD" * 16 + "\n-----END RSA PRIVATE KEY-----\n"
    credentials = {"id_ed25519": "x", "tls/server.PEM": "x", "prod.env": "x", ".env": "x", "deploy": key}
    bundles = {"app.min.js": "x", "main.3f2a.js": "var a=1;" * 500}
    binaries = {"lib.dll": "x", "blob.bin": bytes(range(256)), "run": b"\x7fELF"}
    kept = {
        "README.md": "About.",
        "app.js": "var a = 1;\n" * 500,
        "secrets.py": "import os",
        "keys.md": "On keys.",
        "a.jl": "f(x) = 2x",
    }
    summary = prepare_folder(tmp_path, credentials | bundles | binaries | kept | {"slides.pptx": "x"})
    assert texts_by_path(tmp_path) == kept
    assert why_passed_over(summary, tmp_path) == (
        dict.fromkeys(credentials, "keys or credentials")
        | dict.fromkeys(bundles, "a minified bundle")
        | dict.fromkeys(binaries, "a binary")
        | {"slides.pptx": "a document that no reader takes; save it as DOCX or PDF"}
    )
    with pytest.raises(InputError, match="which is a binary"):
        prepare_folder(tmp_path, {}, {"path": "data/blob.bin"})
    prepare_folder(tmp_path, {}, {"path": "data/main.3f2a.js"})
    assert list(texts_by_path(tmp_path)) == ["main.3f2a.js"]


@pytest.mark.parametrize(
    ("others", "is_a_document"),
    [
        (["guide.md"], True),
        (["src/a.py"], True),
        (["src/a.go", "fixtures/a.json", "fixtures/b.json"], True),
        ([], True),
        (["data/train.parquet", "load.py"], False),
        (["train.txt", "valid.txt"], False),
        (["AA/wiki_00"], False),
    ],
)
def test_a_readme_is_a_document_unless_it_is_about_data(tmp_path, others, is_a_document):
    write_files(tmp_path, dict.fromkeys(["README.md", *others], "text"))
    assert ("README.md" in listed(tmp_path)) == is_a_document
