"""Qwen3-VL's arithmetic: sizes, which frames to take, patches and positions."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lmcore.base.errors import InputError
from lmcore.chat.turns import Kind
from lmcore.vision.settings import TOKEN_SIDE, EncoderSettings

PATCH_SIDE = 16  # pixels; a token is two patches by two
GROUP_FRAMES = 2  # a group is the consecutive frames that share their tokens
MIN_IMAGE_PIXELS, MIN_CLIP_PIXELS = 65536, 4096
MAX_ASPECT = 200
MIN_FRAMES, MAX_FRAMES = 4, 768
MIN_TOKENS_PER_GROUP = 64  # a long clip gives up frames before it gives up more detail than this
# Qwen3-VL-Embedding's own limits.
EMBEDDING_MIN_IMAGE_PIXELS = 4 * TOKEN_SIDE**2
EMBEDDING_FRAME_PIXELS = 128 * TOKEN_SIDE**2, 768 * TOKEN_SIDE**2  # the least and the most
EMBEDDING_CLIP_PIXELS = 7680 * TOKEN_SIDE**2  # of one frame from each group
EMBEDDING_MAX_FRAMES = 64


class MediaError(InputError):
    """A picture or clip that cannot be used."""


class Shape(NamedTuple):
    """The size of a picture or clip after resizing."""

    kind: Kind
    height: int
    width: int
    times: tuple[float, ...] = ()  # seconds, one for each group of a clip

    @property
    def groups(self) -> int:
        return len(self.times) or 1

    @property
    def tokens_per_group(self) -> int:
        return self.height * self.width // TOKEN_SIDE**2

    @property
    def tokens(self) -> int:
        return self.groups * self.tokens_per_group

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.groups, self.height // PATCH_SIDE, self.width // PATCH_SIDE


class Visual(NamedTuple):
    shape: Shape
    pixels: np.ndarray  # (frames, height, width, 3) uint8: one frame for a picture, two for each group


def fit_size(height: float, width: float, min_pixels: float, max_pixels: float) -> tuple[int, int]:
    """Return a height and width that are multiples of 32, near the original shape and within the limits."""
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
    return Shape("image", *fit_size(height, width, min_image_pixels(settings), settings.max_pixels))


def min_image_pixels(settings: EncoderSettings) -> int:
    return EMBEDDING_MIN_IMAGE_PIXELS if settings.for_embedding else MIN_IMAGE_PIXELS


def timestamp(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>"


def plan_clip(
    frames: int, rate: float, height: float, width: float, settings: EncoderSettings, max_tokens: int
) -> tuple[list[int], Shape]:
    """Return the frames to take and their shape."""
    if min(height, width) < TOKEN_SIDE:
        scale = TOKEN_SIDE / min(height, width)
        height, width = int(height * scale), int(width * scale)

    if settings.for_embedding:
        count, size = _frames_to_embed(frames, rate, height, width, settings)
    else:
        count, size = _frames_within(max_tokens, frames, rate, height, width, settings)
    chosen = np.linspace(0, frames - 1, count).round().astype(int).tolist()
    if count % GROUP_FRAMES:
        chosen.append(chosen[-1])
    pairs = zip(chosen[::2], chosen[1::2], strict=True)
    times = tuple((first / rate + second / rate) / 2 for first, second in pairs)
    return chosen, Shape("video", *size, times)


def _frames_within(
    max_tokens: int, frames: int, rate: float, height: float, width: float, settings: EncoderSettings
) -> tuple[int, tuple[int, int]]:
    """Return how many frames to take, and their size. To fit, only what the settings leave open shrinks."""

    def frame_size(count: int, group_tokens: int) -> tuple[int, int]:
        if settings.size:
            return settings.size, settings.size
        max_pixels = min(settings.max_pixels, group_tokens * TOKEN_SIDE**2)
        return fit_size(height, width, MIN_CLIP_PIXELS / (count + count % GROUP_FRAMES), max_pixels)

    # For each group: at worst a token for each character of its timestamp, and its start and end tokens.
    overhead = len(timestamp(frames / rate)) + 2 if settings.timestamps else 0
    if settings.groups:
        count = GROUP_FRAMES * settings.groups
    else:
        count = min(max(int(frames / rate * settings.fps), MIN_FRAMES), MAX_FRAMES, frames)
        min_tokens = math.prod(frame_size(count, MIN_TOKENS_PER_GROUP)) // TOKEN_SIDE**2
        count = min(count, GROUP_FRAMES * max(1, max_tokens // (min_tokens + overhead)))
    groups = math.ceil(count / GROUP_FRAMES)
    return count, frame_size(count, max(1, max_tokens // groups - overhead))


def _frames_to_embed(
    frames: int, rate: float, height: float, width: float, settings: EncoderSettings
) -> tuple[int, tuple[int, int]]:
    wanted = min(max(frames / rate * settings.fps, MIN_FRAMES), EMBEDDING_MAX_FRAMES, frames)
    groups = max(1, int(wanted // GROUP_FRAMES))
    if settings.size:
        return groups * GROUP_FRAMES, (settings.size, settings.size)
    least, most = EMBEDDING_FRAME_PIXELS
    most = min(most, settings.max_pixels, EMBEDDING_CLIP_PIXELS // groups)
    return groups * GROUP_FRAMES, fit_size(height, width, least, most)


def patches(visual: Visual) -> np.ndarray:
    """Return the pixels as (patches, 1536) uint8, with the four patches of each token side by side."""
    shape, pixels = visual
    frames = np.broadcast_to(pixels, (GROUP_FRAMES, *pixels.shape[1:])) if len(pixels) == 1 else pixels
    rows, columns = shape.height // TOKEN_SIDE, shape.width // TOKEN_SIDE
    blocks = frames.reshape(shape.groups, GROUP_FRAMES, rows, 2, PATCH_SIDE, columns, 2, PATCH_SIDE, 3)
    # group, token row, token column, patch row, patch column, channel, frame, y, x
    return blocks.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * GROUP_FRAMES * PATCH_SIDE**2)


def positions(visual_mask: np.ndarray, shapes: Iterable[Shape]) -> np.ndarray:
    """Return the M-RoPE positions, shaped (3, length): time, height and width."""
    result = np.empty((3, len(visual_mask)), np.int64)
    pads = np.flatnonzero(visual_mask)
    end = pads_used = position = 0
    for shape in shapes:
        rows, columns = shape.height // TOKEN_SIDE, shape.width // TOKEN_SIDE
        for _ in range(shape.groups):
            start = int(pads[pads_used])
            result[:, end:start] = position + np.arange(start - end)
            position += start - end
            end = start + rows * columns
            pads_used += rows * columns
            result[:, start:end] = position + np.indices((1, rows, columns)).reshape(3, -1)
            position += max(rows, columns)
    result[:, end:] = position + np.arange(len(visual_mask) - end)
    return result
