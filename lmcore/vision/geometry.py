"""Qwen3-VL's arithmetic: sizes, which frames to take, patches and positions."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lmcore.base.errors import InputError
from lmcore.chat.turns import Kind
from lmcore.vision.settings import TOKEN_SIDE, EncoderSettings

PATCH_SIDE, GROUP_FRAMES = 16, 2
MIN_IMAGE_PIXELS, MIN_CLIP_PIXELS = 65536, 4096
MAX_ASPECT = 200
MIN_FRAMES, MAX_FRAMES = 4, 768
FEWEST_TOKENS_A_GROUP = 64  # a long clip gives up frames before it gives up more detail than this


class MediaError(InputError):
    """A picture or clip that cannot be used."""


class Shape(NamedTuple):
    """A picture or a clip after resizing."""

    kind: Kind
    height: int
    width: int
    times: tuple[float, ...] = ()  # seconds, one for each group of a clip

    @property
    def groups(self) -> int:
        return len(self.times) or 1

    @property
    def tokens_a_group(self) -> int:
        return self.height * self.width // TOKEN_SIDE**2

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.groups, self.height // PATCH_SIDE, self.width // PATCH_SIDE


class Visual(NamedTuple):
    shape: Shape
    pixels: np.ndarray  # (frames, height, width, 3) uint8: one frame for a picture, two for each group


def fit(height: float, width: float, min_pixels: float, max_pixels: float) -> tuple[int, int]:
    """Sides that are multiples of 32, near the original shape and within the pixel budget."""
    if max(height, width) > MAX_ASPECT * min(height, width):
        raise MediaError(f"it is {width:.0f}x{height:.0f}, but Qwen3-VL takes no shape beyond {MAX_ASPECT}:1")
    rows, columns = round(height / TOKEN_SIDE), round(width / TOKEN_SIDE)
    if rows * columns * TOKEN_SIDE**2 < min(min_pixels, max_pixels):
        scale = math.sqrt(min(min_pixels, max_pixels) / (height * width))
        rows, columns = math.ceil(height * scale / TOKEN_SIDE), math.ceil(width * scale / TOKEN_SIDE)
    if rows * columns * TOKEN_SIDE**2 > max_pixels:
        scale = math.sqrt(height * width / max_pixels)
        rows, columns = (max(1, math.floor(side / scale / TOKEN_SIDE)) for side in (height, width))
    return rows * TOKEN_SIDE, columns * TOKEN_SIDE


def image_shape(height: int, width: int, settings: EncoderSettings) -> Shape:
    if settings.size:
        return Shape("image", settings.size, settings.size)
    return Shape("image", *fit(height, width, MIN_IMAGE_PIXELS, settings.max_pixels))


def timestamp(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>"


def plan_clip(
    frames: int, rate: float, height: float, width: float, settings: EncoderSettings, room: int
) -> tuple[list[int], Shape]:
    """The frames to take and their shape, within `room` tokens. Only what the settings leave open gives way."""
    if min(height, width) < TOKEN_SIDE:
        scale = TOKEN_SIDE / min(height, width)
        height, width = int(height * scale), int(width * scale)

    def sides(count: int, max_pixels: float) -> tuple[int, int]:
        if settings.size:
            return settings.size, settings.size
        return fit(height, width, MIN_CLIP_PIXELS / (count + count % GROUP_FRAMES), max_pixels)

    def tokens(size: tuple[int, int]) -> int:
        return size[0] * size[1] // TOKEN_SIDE**2

    # At worst a token for each character, and the marks on either side.
    overhead = len(timestamp(frames / rate)) + 2 if settings.timestamps else 0
    if settings.groups:
        count = GROUP_FRAMES * settings.groups
    else:
        count = min(max(int(frames / rate * settings.fps), MIN_FRAMES), MAX_FRAMES, frames)
        least = tokens(sides(count, min(settings.max_pixels, FEWEST_TOKENS_A_GROUP * TOKEN_SIDE**2)))
        count = min(count, GROUP_FRAMES * max(1, room // (least + overhead)))
    groups = -(-count // GROUP_FRAMES)
    size = sides(count, min(settings.max_pixels, max(1, room // groups - overhead) * TOKEN_SIDE**2))

    chosen = np.linspace(0, frames - 1, count).round().astype(int).tolist()
    chosen += chosen[-1:] * (count % GROUP_FRAMES)
    times = tuple(
        (first / rate + second / rate) / 2 for first, second in zip(chosen[::2], chosen[1::2], strict=True)
    )
    return chosen, Shape("video", *size, times)


def patches(visual: Visual) -> np.ndarray:
    """(patches, 1536) uint8, with the four patches of each token side by side."""
    shape, pixels = visual
    frames = np.broadcast_to(pixels, (GROUP_FRAMES, *pixels.shape[1:])) if len(pixels) == 1 else pixels
    rows, columns = shape.height // TOKEN_SIDE, shape.width // TOKEN_SIDE
    cut = frames.reshape(shape.groups, GROUP_FRAMES, rows, 2, PATCH_SIDE, columns, 2, PATCH_SIDE, 3)
    # group, token row, token column, patch row, patch column, channel, frame, y, x
    return cut.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * GROUP_FRAMES * PATCH_SIDE**2)


def positions(visual_mask: np.ndarray, shapes: Iterable[Shape]) -> np.ndarray:
    """M-RoPE positions, (3, length): time, height, width."""
    result = np.empty((3, len(visual_mask)), np.int64)
    pads = np.flatnonzero(visual_mask)
    done = used = position = 0
    for shape in shapes:
        rows, columns = shape.height // TOKEN_SIDE, shape.width // TOKEN_SIDE
        for _ in range(shape.groups):
            start = int(pads[used])
            result[:, done:start] = position + np.arange(start - done)
            position += start - done
            done, used = start + rows * columns, used + rows * columns
            result[:, start:done] = position + np.indices((1, rows, columns)).reshape(3, -1)
            position += max(rows, columns)
    result[:, done:] = position + np.arange(len(visual_mask) - done)
    return result
