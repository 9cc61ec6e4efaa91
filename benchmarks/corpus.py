"""A corpus that anyone can fetch: the prose, translations and code in some Python wheels, which are never installed.

The text stays under its packages' licences.
"""

import gzip
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import xxhash

WHEELS = [
    "ansible==10.7.0",  # manuals of modules, within code
    "awscli==1.36.0",  # examples in reStructuredText
    "botocore==1.35.59",  # English prose
    "django==5.1.3",  # messages in about 90 languages
    "sympy==1.13.3",
    "transformers==4.46.2",
]
FILES = 16
DOCUMENT_CHARS = range(500, 300_000)  # others are stubs, or generated tables
BYTES_OF_A_WHEEL = 60_000_000
PARAGRAPHS_A_PAGE = 40


def write_corpus(folder: Path) -> None:
    """Write JSON Lines files that each have the same mix of texts. The same wheels give the same bytes."""
    lines: dict[int, bytes] = {}  # by the text's hash
    with tempfile.TemporaryDirectory() as downloads:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*download, "--dest", downloads, *WHEELS], check=True)
        for wheel in sorted(Path(downloads).iterdir()):
            size = 0
            for name, text in _texts(wheel):
                if len(text) in DOCUMENT_CHARS and size < BYTES_OF_A_WHEEL:
                    line = json.dumps({"id": name, "text": text}, ensure_ascii=False).encode() + b"\n"
                    size += len(lines.setdefault(xxhash.xxh3_64_intdigest(text.encode()), line))
    ordered = [lines[key] for key in sorted(lines)]
    for number in range(FILES):
        (folder / f"part-{number:03}.jsonl").write_bytes(b"".join(ordered[number::FILES]))


def _texts(wheel: Path) -> Iterator[tuple[str, str]]:
    with zipfile.ZipFile(wheel) as archive:
        for name in sorted(archive.namelist()):
            if name.endswith((".py", ".po", ".rst", ".md")):
                yield name, archive.read(name).decode(errors="ignore")
            elif name.endswith("service-2.json.gz"):
                paragraphs = re.findall("<p>(.*?)</p>", gzip.decompress(archive.read(name)).decode())
                distinct = list(dict.fromkeys(re.sub("<[^>]*>", "", paragraph) for paragraph in paragraphs))
                for start in range(0, len(distinct), PARAGRAPHS_A_PAGE):
                    yield f"{name}#{start}", "\n\n".join(distinct[start : start + PARAGRAPHS_A_PAGE])
