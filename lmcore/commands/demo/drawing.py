"""Pictures and clips of simple shapes, for the demo."""

import json
import random
from pathlib import Path

import av
from PIL import Image, ImageDraw

SIDE = 64
FRAMES = 8
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 220)}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
PICTURE_PROMPT = "What is this?"
CLIP_PROMPT = "Which way does it move?"


def draw_shape(colour: str, shape: str, x: float, y: float, radius: float) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(picture)
    box = (x - radius, y - radius, x + radius, y + radius)
    if shape == "triangle":
        pen.polygon([(x, box[1]), (box[0], box[3]), box[2:]], COLOURS[colour])
    elif shape == "circle":
        pen.ellipse(box, COLOURS[colour])
    else:
        pen.rectangle(box, COLOURS[colour])
    return picture


def draw_picture(path: Path, rng: random.Random) -> dict[str, str]:
    colour, shape = rng.choice(list(COLOURS)), rng.choice(SHAPES)
    x, y = (SIDE / 2 + rng.uniform(-5, 5) for _ in "xy")
    draw_shape(colour, shape, x, y, rng.uniform(16, 26)).save(path)
    return {
        "image": f"{path.parent.name}/{path.name}",
        "prompt": PICTURE_PROMPT,
        "text": f"a {colour} {shape}",
    }


def draw_clip(path: Path, rng: random.Random) -> dict[str, str]:
    colour, shape, direction = (rng.choice(list(options)) for options in (COLOURS, SHAPES, DIRECTIONS))
    x, y = (SIDE / 2 + rng.uniform(-6, 6) for _ in "xy")
    radius = rng.uniform(8, 12)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=FRAMES, options={"qmax": "4"})
        stream.width = stream.height = SIDE
        for frame in range(FRAMES):
            across, down = (step * 4 * (frame - (FRAMES - 1) / 2) for step in DIRECTIONS[direction])
            picture = draw_shape(colour, shape, x + across, y + down, radius)
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return {"video": f"{path.parent.name}/{path.name}", "prompt": CLIP_PROMPT, "text": direction}


def draw_table(table: Path, pictures: int, clips: int, seed: int = 0) -> list[dict[str, str]]:
    """Write a table of questions and answers, with its media in a folder of the same name."""
    rng = random.Random(seed)
    folder = table.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    rows = [draw_picture(folder / f"{number:04}.png", rng) for number in range(pictures)]
    rows += [draw_clip(folder / f"{number:04}.mp4", rng) for number in range(clips)]
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows
