"""Clips as people see them, decoding little more than the frames that are kept."""

import bisect
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import Type
from PIL import Image

from lmcore import stopping
from lmcore.vision.geometry import MediaError, Visual, plan_clip
from lmcore.vision.pictures import MAX_SOURCE_PIXELS, as_rgb, resized, too_many_pixels
from lmcore.vision.settings import EncoderSettings

# A playlist posing as a clip could name other files, or URLs.
OPEN_OPTIONS = {
    "format_whitelist": "mov,mp4,matroska,webm,avi,gif,apng,mpegts,mpeg,flv,ogg,asf",
    "protocol_whitelist": "none",
}


class _Index(NamedTuple):
    """What a clip's packets say, without decoding any."""

    frames: int
    times: list[int]  # of each frame in the order shown; empty where they cannot be trusted for seeking
    keyframes: list[int]


def load_clip(file: IO[bytes], settings: EncoderSettings, room: int) -> Visual:
    """`room` is the number of tokens that the clip may take."""
    try:
        with _open(file) as container:
            index = _scan(container)
        with _open(file) as container:
            stream = _video_stream(container)
            first = next(container.decode(stream), None)
            if first is None:
                raise MediaError("no frame of the clip can be decoded")
            turns = _turns(first)
            tick = float(stream.time_base or 0)
            rate = float(stream.average_rate or stream.guessed_rate or 24)
            size = first.height, first.width * float(stream.sample_aspect_ratio or 1)
        height, width = size[::-1] if Image.Transpose.TRANSPOSE in turns else size
        seconds = (np.array(index.times) - (index.times or [0])[0]) * tick
        uneven = len(seconds) > 1 and np.abs(seconds - np.arange(len(seconds)) / rate).max() > max(
            0.25, 2 / rate
        )
        if uneven:  # as screen recordings are: plan on an even clock, and take what is on screen at each tick
            rate = (len(seconds) - 1) / seconds[-1]
        chosen, shape = plan_clip(index.frames, rate, height, width, settings, room)
        if uneven:
            chosen = (np.searchsorted(seconds, np.array(chosen) / rate + 1e-6, "right") - 1).tolist()
        if shape.groups * shape.tokens_a_group > settings.max_length:
            raise MediaError(
                f"{shape.groups} groups at {shape.width}x{shape.height} need more tokens than max_length, "
                f"{settings.max_length}. Raise max_length, or lower size or groups"
            )
        pixels = np.empty((len(chosen), shape.height, shape.width, 3), np.uint8)
        with _open(file) as container:
            for place, frame in enumerate(_frames(container, index, chosen)):
                see_through = any(part.is_alpha for part in frame.format.components)
                picture = as_rgb(Image.fromarray(frame.to_ndarray(format="rgba" if see_through else "rgb24")))
                for turn in turns:
                    picture = picture.transpose(turn)
                pixels[place] = resized(picture, shape)
        return Visual(shape, pixels)
    except av.FFmpegError as error:
        raise MediaError(f"the clip is damaged, or not a video ({error.strerror})") from None


def _open(file: IO[bytes]) -> Any:
    file.seek(0)
    return av.open(file, "r", container_options=OPEN_OPTIONS, metadata_errors="ignore")


def _video_stream(container: Any) -> Any:
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise MediaError("the file has no video that can be decoded")
    if stream.codec_context.width * stream.codec_context.height > MAX_SOURCE_PIXELS:
        raise too_many_pixels()
    return stream


def _scan(container: Any) -> _Index:
    stream = _video_stream(container)
    times, keyframes, end = [], [], 0.0
    for packet in container.demux():
        stopping.check()
        if packet.is_corrupt and packet.stream is stream:
            raise MediaError("the clip is damaged or cut short")
        if (at := packet.dts if packet.pts is None else packet.pts) is not None and packet.time_base:
            end = max(end, float((at + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream and packet.size and not packet.is_discard:
            times.append(packet.pts)
            keyframes += [packet.pts] if packet.is_keyframe else []
    stated = (container.duration or 0) / av.time_base
    if not times or end < 0.9 * stated - 0.2:
        raise MediaError(f"the clip is cut short: it should last {stated:.1f} s, but ends at {end:.1f} s")
    seekable = None not in times and container.format.name.startswith(("mov", "matroska"))
    return _Index(len(times), sorted(times), sorted(keyframes)) if seekable else _Index(len(times), [], [])


def _frames(container: Any, index: _Index, chosen: list[int]) -> Iterator[Any]:
    stream = _video_stream(container)
    decoded, frame, number = container.decode(stream), None, -1
    for wanted in chosen:
        if index.keyframes and wanted > number:
            keyframe = index.keyframes[max(0, bisect.bisect_right(index.keyframes, index.times[wanted]) - 1)]
            if index.times[number + 1] < keyframe <= index.times[wanted]:
                container.seek(keyframe, stream=stream)
                decoded = container.decode(stream)
        while number < wanted:
            stopping.check()
            if (following := next(decoded, None)) is None:
                if frame is None or index.frames - number > 3:  # a last packet or two may show nothing
                    raise MediaError(
                        f"the clip is damaged: frame {number + 1} of {index.frames} cannot be decoded"
                    )
                break
            frame = following
            number = (
                bisect.bisect_left(index.times, frame.pts)
                if index.times and frame.pts is not None
                else number + 1
            )
        yield frame


def _turns(frame: Any) -> list[Image.Transpose]:
    """What the display matrix asks for. It maps (x, y) to (ax + cy, bx + dy), so it can mirror as well."""
    matrix = frame.side_data.get(Type.DISPLAYMATRIX)
    if matrix is None:
        return []
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swapped = abs(b) > abs(a)
    across, down = (c, b) if swapped else (a, d)
    turns = {
        Image.Transpose.TRANSPOSE: swapped,
        Image.Transpose.FLIP_LEFT_RIGHT: across < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: down < 0,
    }
    return [turn for turn, needed in turns.items() if needed]
