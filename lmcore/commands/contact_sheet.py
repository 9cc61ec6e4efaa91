"""A contact sheet of the pixels that a vision model gets."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from lmcore.dataset.samples import StoredSample

CELL, LABEL, GAP, COLUMNS, FRAMES_SHOWN = 224, 18, 6, 6, 6


def contact_sheet(samples: Sequence[StoredSample]) -> bytes:
    """Return a PNG of each picture and some frames of each clip, labelled with their samples' numbers."""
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
