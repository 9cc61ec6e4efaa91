"""Extraction: its quality on real pages and documents, and a crawl's way to tokens beside datatrove."""

import gzip
import json
import random
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from lmcore.sources.extraction import docx, markdown, pdf
from lmcore.sources.extraction.charsets import decode
from lmcore.sources.extraction.failures import NoText
from lmcore.sources.extraction.pages import main_text

from harness import Bench, header, measure, row, warm

PEER = Path(__file__).with_name("datatrove_cleaning.py")
PEER_NEEDS = ["trafilatura", "spacy", "nltk", "xxhash"]
MANUALS = [
    "apache2-doc",
    "git-doc",
    "mkdocs-doc",
    "nodejs-doc",
    "postgresql-doc-15",
    "python3.11-doc",
    "sqlite3-doc",
]
PAGES, FILES = 4000, 4
WORD = re.compile(r"[^\W_]+")


def real_pages(bench: Bench) -> dict[str, str]:
    return {
        file.name: decode(file.read_bytes(), "utf-8")
        for file in sorted((bench.shared / "data/html").iterdir())
    }


def manual_pages(bench: Bench) -> dict[str, list[Path]]:
    if not (bench.work / "manuals").exists():
        with bench.making("manuals") as folder:
            subprocess.run(["apt-get", "download", *MANUALS], cwd=folder, check=True, capture_output=True)
            for package in folder.glob("*.deb"):
                subprocess.run(["dpkg", "-x", package, folder / package.name.partition("_")[0]], check=True)
    pages = {name: sorted((bench.work / "manuals" / name).rglob("*.html")) for name in MANUALS}
    return {
        name: [file for file in files if file.is_file() and not file.is_symlink()]
        for name, files in pages.items()
    }


def text_of(page: bytes) -> str:
    try:
        return main_text(page, "utf-8")
    except NoText:
        return ""


def peer_texts(bench: Bench, pages: Iterable[str]) -> list[str]:
    (bench.work / "texts.json").write_text(json.dumps(list(pages)))
    files = bench.work / "texts.json", bench.work / "judged.json"
    subprocess.run([bench.peer_python(*PEER_NEEDS), PEER, "extract", *files], check=True, capture_output=True)
    return json.loads(files[1].read_text())


def pages(bench: Bench) -> None:
    """F1 over snippets that must and must not be in the main text, as trafilatura's own evaluation counts it."""
    expected, real = json.loads((bench.shared / "data/html_expected.json").read_text()), real_pages(bench)
    ours = [text_of((bench.shared / "data/html" / name).read_bytes()) for name in real]
    header("Extractor", "Precision", "Recall", "F1")
    for label, texts in (("lmcore", ours), ("datatrove", peer_texts(bench, real.values()))):
        counts = Counter(
            (kind, " ".join(snippet.split()) in " ".join(text.split()))
            for name, text in zip(real, texts, strict=True)
            for kind in ("with", "without")
            for snippet in expected[name][kind]
        )
        right, wrong, missed = counts["with", True], counts["without", True], counts["with", False]
        shares = right / (right + wrong), right / (right + missed), 2 * right / (2 * right + wrong + missed)
        row(label, *(f"{share:.3f}" for share in shares))


def manuals(bench: Bench) -> None:
    """The share of the manuals' blocks that come out, leaving aside those that are mostly links, as menus are."""
    files = [
        file
        for some in manual_pages(bench).values()
        for file in random.Random(1).sample(some, min(50, len(some)))
    ]
    sources = [decode(file.read_bytes(), "utf-8") for file in files]
    kinds = {"Code": ["pre"], "Paragraphs": ["p"], "List items": ["li"], "Table cells": ["td"]}

    def letters(text: str) -> str:
        return "".join(WORD.findall(text))

    header(f"Of {len(files)} pages", *kinds)
    for label, texts in (
        ("lmcore", [text_of(file.read_bytes()) for file in files]),
        ("datatrove", peer_texts(bench, sources)),
    ):
        counts = Counter[tuple[str, bool]]()
        for source, text in zip(sources, map(letters, texts), strict=True):
            root = markdown.parse(source)
            for kind, tags in kinds.items():
                for block in root.iter(*tags):
                    own, linked = letters(block.text_content()), letters("".join(block.xpath(".//a//text()")))
                    if len(own) > 2 * len(linked):
                        counts[kind, own in text] += 1
        row(
            label,
            *(f"{counts[kind, True] / (counts[kind, True] + counts[kind, False]):.1%}" for kind in kinds),
        )


def documents(bench: Bench) -> None:
    """F1 of the words against docling's output, which is another program's reading and not the truth."""
    header("File", "F1 of words")
    for expected in sorted(
        (bench.shared / "data/documents/expected").iterdir(), key=lambda file: file.suffixes[-2]
    ):
        kind = expected.suffixes[-2][1:]
        text = {"pdf": pdf, "docx": docx}[kind].text_of(
            (expected.parents[1] / kind / expected.stem).read_bytes()
        )
        theirs = re.sub(r"<!--.*?-->|\(https?://\S+\)", "", expected.read_text())
        ours, theirs = Counter(WORD.findall(text)), Counter(WORD.findall(theirs))
        row(expected.stem, f"{2 * (ours & theirs).total() / (ours.total() + theirs.total()):.3f}")


def articles(bench: Bench) -> Iterator[bytes]:
    """Yield the real pages again and again, each time with other English sentences in all of their prose.

    No two have the same text, so no cache or duplicate helps either side, and both have the filters to run.
    """
    randomly, real = random.Random(0), list(real_pages(bench).values())
    prose = " ".join(
        file.read_text() for file in sorted((bench.shared / "data/wiki/wikitext-2-raw").iterdir())
    )
    sentences = [
        re.sub(r" ([,.;])", r"\1", one) for one in re.findall(r"(?<=\. )[A-Z][\w ,;]{40,200} \.", prose)
    ]
    for number in range(PAGES):
        root = markdown.parse(real[number % len(real)])
        for element in root.iter():
            for side in ("text", "tail"):
                size = len((getattr(element, side) or "").strip())
                if size > 30 and element.tag not in ("script", "style"):
                    setattr(element, side, " ".join(randomly.choices(sentences, k=max(1, size // 110))))
        yield markdown.html.tostring(root, encoding="utf-8", doctype="<!DOCTYPE html>")


def write_crawl(folder: Path, contents: Iterable[bytes]) -> None:
    for number, content in enumerate(contents):
        block = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n" + content
        head = (
            f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Record-ID: <urn:page:{number}>\r\n"
            f"WARC-Date: 2026-01-01T00:00:00Z\r\nWARC-Target-URI: https://example.org/{number}\r\n"
            "WARC-Identified-Payload-Type: text/html\r\nContent-Type: application/http; msgtype=response\r\n"
            f"Content-Length: {len(block)}\r\n\r\n"
        )
        with open(folder / f"{number % FILES}.warc.gz", "ab") as file:
            file.write(gzip.compress(head.encode() + block + b"\r\n\r\n", 6))


def crawl(bench: Bench) -> None:
    """From WARC through extraction, Gopher's rules and near-deduplication to GPT-2's tokens."""
    distinct = dict.fromkeys(file.read_bytes() for files in manual_pages(bench).values() for file in files)
    header("Crawl", "Pages", "datatrove", "lmcore", "Ratio", "Tokens of each")
    for name, contents in (("articles", articles(bench)), ("manuals", distinct)):
        if not (folder := bench.work / f"crawl-{name}").exists():
            with bench.making(folder.name) as draft:
                write_crawl(draft, contents)
        shutil.rmtree(out := bench.work / "datatrove-out", ignore_errors=True)
        peer = measure(
            [
                bench.peer_python(*PEER_NEEDS),
                PEER,
                "crawl",
                warm(folder),
                out,
                bench.gpt2() / "tokenizer.json",
            ]
        )
        recipe = {
            "sources": {"web": {"path": folder}},
            "clean": {"filters": ["gopher"], "dedup": "near"},
            "split": {"validation": 0},
            "tokenizer": {"type": "pretrained", "path": bench.gpt2()},
        }
        with bench.server() as env:
            ours = bench.prepare_often(recipe, env)
        peer_tokens = sum(file.stat().st_size for file in (out / "tokens").glob("*.ds")) // 2
        times = f"{peer.seconds:.1f} s", f"{ours.seconds:.1f} s", f"{ours.seconds / peer.seconds:.2f}"
        row(
            name,
            f"{ours.dataset['documents']['read']:,}",
            *times,
            f"{peer_tokens:,} and {ours.dataset['tokens']['train']:,}",
        )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (pages, manuals, documents, crawl)}
    bench = Bench(__doc__, list(cases))
    for case in bench.arguments.only:
        cases[case](bench)
