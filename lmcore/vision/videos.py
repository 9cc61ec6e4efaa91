"""Decoding clips as a player shows them, and little more of them than the frames that are kept."""

import bisect
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import Type
from PIL import Image

from lmcore.base import stopping
from lmcore.base.hashing import digest
from lmcore.vision.colours import as_rgb
from lmcore.vision.decoding import Decoded, decoding
from lmcore.vision.geometry import MediaError, Shape, Visual, plan_clip
from lmcore.vision.pictures import MAX_SOURCE_PIXELS, resized, source_hash, too_many_pixels
from lmcore.vision.settings import EncoderSettings

# A playlist posing as a clip could name other files, or URLs.
OPEN_OPTIONS = {
    "format_whitelist": "mov,mp4,matroska,webm,avi,gif,apng,mpegts,mpeg,flv,ogg,asf",
    "protocol_whitelist": "none",
}
# Their clocks may jump where recordings were joined. As in FFmpeg, a longer gap is taken for such a jump.
JUMPING_FORMATS = ("mpegts", "mpeg")
MAX_GAP_SECONDS = 10
# FFmpeg's own decoders for these leave out the alpha channel.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class _PacketIndex(NamedTuple):
    """What a clip's packets say, without decoding any."""

    frames: int
    seconds: np.ndarray  # when each frame is shown, from 0; empty where the file has no clock to trust
    times: list[int]  # the same in the stream's units; empty where they cannot be trusted for seeking
    keyframes: list[int]


def load_clip(source: IO[bytes], settings: EncoderSettings, max_tokens: int) -> Decoded:
    """Decode and resize as many evenly spaced frames as fit in `max_tokens`."""
    with decoding(source, "the clip is damaged, or not a video") as file:
        with _open(file) as container:
            index = _scan(container)
        with _open(file) as container:
            stream = _video_stream(container)
            first = next(container.decode(stream), None)
            if first is None:
                raise MediaError("no frame of the clip can be decoded")
            transposes = _display_transposes(first)
            rate = float(stream.average_rate or stream.guessed_rate or 24)
            size = first.height, first.width * float(stream.sample_aspect_ratio or 1)
        height, width = size[::-1] if Image.Transpose.TRANSPOSE in transposes else size
        chosen, shape = _plan(index, rate, height, width, settings, max_tokens)

        # The hash takes the same frames under any settings. The first and the last are always chosen anyway.
        hashed = {0, index.frames // 2, index.frames - 1}
        hashes = []
        wanted = sorted(hashed.union(chosen))
        pixels = np.empty((len(chosen), shape.height, shape.width, 3), np.uint8)
        with _open(file) as container:
            for number, frame in zip(wanted, _read_frames(container, index, wanted), strict=True):
                picture = _to_picture(frame, transposes)
                if number in hashed:
                    hashes.append(source_hash(picture))
                if number in chosen:
                    pixels[np.equal(chosen, number)] = resized(picture, shape)
        return Decoded(Visual(shape, pixels), int(digest(index.frames, hashes)[:16], 16))


def _plan(
    index: _PacketIndex, rate: float, height: float, width: float, settings: EncoderSettings, max_tokens: int
) -> tuple[list[int], Shape]:
    """Return the numbers of the frames to take, and their shape. `rate` is the one that the file states."""
    seconds = index.seconds
    drift = np.abs(seconds - np.arange(len(seconds)) / rate).max(initial=0)
    uneven = drift > max(0.25, 2 / rate)
    if uneven:  # as screen recordings are: plan on an even clock, and take what is on screen at each tick
        rate = (len(seconds) - 1) / seconds[-1]
    chosen, shape = plan_clip(index.frames, rate, height, width, settings, max_tokens)
    if uneven:
        chosen = (np.searchsorted(seconds, np.array(chosen) / rate + 1e-6, "right") - 1).tolist()
    if shape.tokens > settings.max_length:
        raise MediaError(
            f"{shape.groups} groups at {shape.width}x{shape.height} need more tokens than max_length, "
            f"{settings.max_length}. Raise max_length, or lower size or groups"
        )
    return chosen, shape


def _to_picture(frame: Any, transposes: list[Image.Transpose]) -> Image.Image:
    has_alpha = any(part.is_alpha for part in frame.format.components)
    picture = as_rgb(Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24")))
    for transpose in transposes:
        picture = picture.transpose(transpose)
    return picture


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


def _scan(container: Any) -> _PacketIndex:
    stream = _video_stream(container)
    times, decode_times, keyframes = [], [], []
    end = 0.0
    for packet in container.demux():
        stopping.check()
        if packet.is_corrupt and packet.stream is stream:
            raise MediaError("the clip is damaged or cut short")
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is not None and packet.time_base:
            end = max(end, float((timestamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream and packet.size and not packet.is_discard:
            times.append(packet.pts)
            decode_times.append(packet.dts)
            if packet.is_keyframe:
                keyframes.append(packet.pts)
    duration = (container.duration or 0) / av.time_base
    if not times or end < 0.9 * duration - 0.2:
        raise MediaError(f"the clip is cut short: it should last {duration:.1f} s, but ends at {end:.1f} s")
    seconds = _frame_seconds(container, stream, decode_times if None in times else times)
    if None not in times and container.format.name.startswith(("mov", "matroska")):
        return _PacketIndex(len(times), seconds, sorted(times), sorted(keyframes))
    return _PacketIndex(len(times), seconds, [], [])


def _frame_seconds(container: Any, stream: Any, times: list[Any]) -> np.ndarray:
    """Return when each frame is shown, in seconds from the first. `times` are in the order of the packets."""
    if None in times or not stream.time_base or min(times) == max(times):
        return np.empty(0)
    seconds = (np.array(times) - min(times)) * float(stream.time_base)
    if container.format.name in JUMPING_FORMATS:
        repeats = len(set(times)) < len(times)
        if repeats or np.abs(np.diff(seconds)).max() > MAX_GAP_SECONDS:
            return np.empty(0)
    return np.sort(seconds)


def _decode(container: Any, stream: Any) -> Iterator[Any]:
    """Decode frames from the container's current position, with their alpha channel if they have one."""
    name = ALPHA_DECODERS.get(stream.codec_context.name)
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not (name and has_alpha):
        return container.decode(stream)
    decoder: Any = av.CodecContext.create(name, "r")
    return (frame for packet in container.demux(stream) for frame in decoder.decode(packet))


def _read_frames(container: Any, index: _PacketIndex, chosen: list[int]) -> Iterator[Any]:
    """Yield the chosen frames in order, seeking wherever a keyframe lies before the next one."""
    stream = _video_stream(container)
    decoded = _decode(container, stream)
    frame, number = None, -1  # the last one decoded
    for wanted in chosen:
        if index.keyframes and wanted > number:
            keyframe = index.keyframes[max(0, bisect.bisect_right(index.keyframes, index.times[wanted]) - 1)]
            if index.times[number + 1] < keyframe <= index.times[wanted]:
                container.seek(keyframe, stream=stream)
                decoded = _decode(container, stream)
        while number < wanted:
            stopping.check()
            if (next_frame := next(decoded, None)) is None:
                if frame is None or index.frames - number > 3:  # a last packet or two may show nothing
                    raise MediaError(
                        f"the clip is damaged: frame {number + 1} of {index.frames} cannot be decoded"
                    )
                break
            frame = next_frame
            if index.times and frame.pts is not None:
                number = bisect.bisect_left(index.times, frame.pts)
            else:
                number += 1
        yield frame


def _display_transposes(frame: Any) -> list[Image.Transpose]:
    """Return the steps that apply the display matrix. It maps (x, y) to (ax + cy, bx + dy), so it can mirror."""
    matrix = frame.side_data.get(Type.DISPLAYMATRIX)
    if matrix is None:
        return []
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swapped = abs(b) > abs(a)
    across, down = (c, b) if swapped else (a, d)
    transposes = {
        Image.Transpose.TRANSPOSE: swapped,
        Image.Transpose.FLIP_LEFT_RIGHT: across < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: down < 0,
    }
    return [transpose for transpose, needed in transposes.items() if needed]
