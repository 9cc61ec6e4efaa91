"""Showing vision samples: their text, and a contact sheet of the pixels that the model gets."""

import io
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from lmcore.dataset.samples import StoredSample
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.layout import PADS

CELL, LABEL, GAP, COLUMNS, FRAMES_SHOWN = 224, 18, 6, 6, 6


def describe_sample(sample: StoredSample, tokenizer: Tokenizer) -> dict[str, Any]:
    ids, is_answer = sample.encoded
    pads = {tokenizer.token_id(token): token for token in PADS.values()}
    text = "".join(
        f"{pads[pad]}x{len(list(run))}" if pad is not None else tokenizer.decode(list(run), False)
        for pad, run in itertools.groupby(ids.tolist(), lambda id: id if id in pads else None)
    )
    return {
        "source": "vision",
        "path": sample.path,
        "line": sample.line,
        "tokens": len(ids),
        "text": text,
        "answer": tokenizer.decode(ids[is_answer], False),
        "media": [shape._asdict() for shape, _ in sample.visuals],
    }


def contact_sheet(samples: Sequence[StoredSample]) -> bytes:
    """A PNG with a cell for each picture, and for some frames of each clip, labelled with its sample's number."""
    cells = []
    for number, sample in enumerate(samples, 1):
        for shape, pixels in sample.visuals:
            for frame in np.unique(np.linspace(0, len(pixels) - 1, FRAMES_SHOWN).round().astype(int)):
                when = f", {shape.times[frame // 2]:.1f} s" if shape.times else ""
                cells.append((f"{number}: {shape.width}x{shape.height}{when}", pixels[frame]))
    columns, rows = max(1, min(COLUMNS, len(cells))), max(1, -(-len(cells) // COLUMNS))
    sheet = Image.new("RGB", (GAP + columns * (CELL + GAP), GAP + rows * (CELL + LABEL + GAP)), "#dddddd")
    for index, (label, pixels) in enumerate(cells):
        x, y = GAP + index % COLUMNS * (CELL + GAP), GAP + index // COLUMNS * (CELL + LABEL + GAP)
        ImageDraw.Draw(sheet).text((x, y), label, "black", font_size=13)
        sheet.paste(ImageOps.contain(Image.fromarray(pixels), (CELL, CELL)), (x, y + LABEL))
    png = io.BytesIO()
    sheet.save(png, "PNG")
    return png.getvalue()
