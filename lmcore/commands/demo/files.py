"""The demo's data and recipe, made from what every Python has."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from lmcore.base.errors import InputError
from lmcore.commands.demo.drawing import draw_table

MARKER = ".lmcore-demo"
PROMPT = 'The "for" statement'
VISION_RECIPE = """\
# Pictures and clips: shapes that lmcore drew, with a question and an answer for each.
output: vision
vision: {path: shapes.jsonl, size: 64, groups: 2}
split: {validation: 0.05}
tokenizer: {type: bpe, vocab_size: 512}
model: {type: qwen3_vl, hidden_size: 64, num_hidden_layers: 2}
optimizer: {lr: 1e-3}
train: {steps: 800, batch_size: 16, eval_every: 100}
"""
TEXT_RECIPE = """\
# Text: the help topics of Python's standard library (PSF licence), one paragraph a document.
output: text
sources:
  python_topics: {path: topics.jsonl}
split: {validation: 0.05}
tokenizer: {type: bpe, vocab_size: 2048}
optimizer: {lr: 3e-3}
train: {steps: 250, seq_length: 64, batch_size: 16, eval_every: 100}
"""


def write_demo(folder: Path) -> None:
    """Write the demo's files. Those that exist are left alone, so that they can be edited and run again."""
    if folder.exists() and not (folder / MARKER).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} holds other files. Give `lmcore demo` a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    paragraphs = dict.fromkeys(
        " ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")
    )
    lines = "".join(json.dumps({"text": text}) + "\n" for text in paragraphs if len(text) > 80)
    files = {"topics.jsonl": lines, "text.yaml": TEXT_RECIPE, "vision.yaml": VISION_RECIPE}
    for name, content in files.items():
        if not (folder / name).exists():
            (folder / name).write_text(content, encoding="utf-8")
    for name, pictures, clips, seed in (("shapes.jsonl", 1500, 500, 0), ("unseen.jsonl", 2, 2, 1)):
        if not (folder / name).exists():
            draw_table(folder / name, pictures, clips, seed)
