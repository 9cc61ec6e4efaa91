"""Odd pictures and clips end as the right pixels or as a MediaError, and I/O errors stay what they are."""

import errno
import io
import random
import struct
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from lmcore.tokenizer.chars import char_tokenizer
from lmcore.vision import VisionEncoder
from lmcore.vision.geometry import MediaError
from lmcore.vision.pictures import load_picture
from lmcore.vision.settings import EncoderSettings
from lmcore.vision.videos import load_clip

from support import write_clip

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_AS_BLUE = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def encoder():
    return VisionEncoder(char_tokenizer("a"), size=64)


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def seen(encoder, source):
    return encoder.image(source).visuals[0].pixels[0].astype(int)


def exif(*tags):
    """Each tag is its number, type, count and four bytes of value."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("resolution", [b"72\0", b"1\0", b"\0"])
def test_a_tag_of_the_wrong_type_does_not_stop_turning_upright(encoder, format, resolution):
    stored = Image.new("RGB", (64, 64))
    stored.paste("white", (0, 0, 32, 32))
    tags = exif((274, 3, 1, b"\6"), (282, 2, len(resolution), resolution), (296, 3, 1, b"\2"))
    pixels = seen(encoder, saved(stored, format, exif=tags))
    assert np.abs(pixels - np.rot90(np.asarray(stored), -1)).mean() < 3


@pytest.mark.parametrize("broken", [b"Exif\0\0nonsense", b"Exif\0\0II*\0"])
def test_broken_exif_leaves_the_picture_as_stored(encoder, broken):
    assert (seen(encoder, saved(Image.fromarray(NOISE), exif=broken)) == NOISE).all()


def test_a_png_with_a_large_profile_or_text_is_read(encoder):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * (2 << 20), zip=True)
    for options in ({"icc_profile": SRGB + bytes(2 << 20)}, {"pnginfo": text}):
        assert (seen(encoder, saved(Image.fromarray(NOISE), **options)) == NOISE).all()


@pytest.mark.parametrize(
    ("mode", "format", "alpha", "expected"),
    [
        ("RGB", "PNG", 255, (20, 90, 200)),
        ("RGB", "JPEG", 255, (20, 90, 200)),
        ("RGB", "TIFF", 255, (20, 90, 200)),
        ("P", "PNG", 255, (20, 90, 200)),
        ("RGBA", "PNG", 128, (137, 172, 227)),
    ],
)
def test_a_colour_profile_is_converted_to_srgb(encoder, mode, format, alpha, expected):
    picture = Image.new("RGBA", (64, 64), (200, 90, 20, alpha)).convert(mode, palette=Image.Palette.ADAPTIVE)
    content = saved(picture, format, icc_profile=RED_AS_BLUE)
    for source in (content, Image.open(io.BytesIO(content))):
        assert np.abs(seen(encoder, source) - expected).max() <= 2


def test_a_grey_profile_is_converted_to_srgb(encoder):
    linear = b"curv" + bytes(8)
    tags = struct.pack(">I4sII", 1, b"kTRC", 144, len(linear)) + linear
    header = struct.pack(">I", 128 + len(tags)) + SRGB[4:16] + b"GRAY" + SRGB[20:128]
    pixels = seen(encoder, saved(Image.new("L", (64, 64), 128), icc_profile=header + tags))
    assert np.abs(pixels - 188).max() <= 1


@pytest.mark.parametrize(
    "profile", [SRGB, b"nonsense", SRGB[:200], RED_AS_BLUE.replace(b"RGB ", b"CMYK")], ids=range(4)
)
def test_an_srgb_or_broken_profile_changes_no_pixel(encoder, profile):
    assert (seen(encoder, saved(Image.fromarray(NOISE), icc_profile=profile)) == NOISE).all()


def test_a_float_picture_with_a_gap_keeps_its_levels(encoder):
    levels = np.full((64, 64), 0.5, np.float32)
    levels[0, 0] = np.nan
    assert seen(encoder, saved(Image.fromarray(levels), "TIFF"))[9, 9].tolist() == [128] * 3


def write_timed(path, codec, ticks):
    """Each frame is two levels brighter than the last. A tick is a thirtieth of a second."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=30, width=32, height=32)
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 2 * number, np.uint8))
            frame.pts, frame.time_base = tick, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.flv", "h264"), ("a.flv", "flv"), ("a.avi", "mpeg4"), ("a.ts", "h264"), ("a.wmv", "wmv2")],
)
def test_an_uneven_frame_rate_is_stamped_as_in_mp4(encoder, tmp_path, name, codec):
    ticks = [*range(90), *range(90, 631, 30)]  # 3 s at 30 frames a second, then 18 s at one
    (expected,) = encoder.video(write_timed(tmp_path / "a.mp4", "h264", ticks), groups=4).visuals
    (clip,) = encoder.video(write_timed(tmp_path / name, codec, ticks), groups=4).visuals
    assert expected.shape.times[-1] > 19
    assert clip.shape.times == pytest.approx(expected.shape.times, abs=0.05)
    assert np.abs(clip.pixels.astype(int) - expected.pixels).mean() < 3


def test_a_jump_in_the_clock_of_joined_recordings_is_no_pause(encoder, tmp_path):
    path = write_timed(tmp_path / "a.ts", "h264", [*range(45), *range(9000, 9045)])
    assert encoder.video(path, groups=2).visuals[0].shape.times[-1] < 3


def test_a_transparent_webm_lands_on_white(encoder, tmp_path):
    pixels = np.zeros((64, 64, 4), np.uint8)
    pixels[:, 32:, 3] = 255
    with av.open(str(tmp_path / "a.webm"), "w") as container:
        stream = container.add_stream("libvpx-vp9", 10, {"g": "5"}, width=64, height=64, pix_fmt="yuva420p")
        for _ in range(30):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        container.mux(stream.encode())
    frames = encoder.video(tmp_path / "a.webm", groups=2).visuals[0].pixels
    assert frames[:, :, :24].min() > 250 and frames[:, :, 40:].max() < 5


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "a.mkv"
    write_clip(path, [np.roll(NOISE, n, 0) for n in range(6)])
    return path.read_bytes()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "clip"]
)
def test_any_damage_is_a_media_error(encoder, clip, tmp_path, monkeypatch, format):
    monkeypatch.setattr("lmcore.vision.pictures.MAX_SOURCE_PIXELS", 100_000)
    tags = exif((274, 3, 1, b"\6"), (296, 3, 1, b"\2"))
    whole = clip if format == "clip" else saved(Image.fromarray(NOISE[:8, :8]), format, exif=tags)
    chance = random.Random(0)
    for _ in range(40):
        content = bytearray(whole)
        for _ in range(3):
            content[chance.randrange(min(len(whole), 600))] = chance.choice([0, 1, 2, 5, 127, 255])
        (tmp_path / "file").write_bytes(content)
        with suppress(MediaError):
            (encoder.video if format == "clip" else encoder.image)(tmp_path / "file")


class Failing(io.BytesIO):
    """Its read with the number `at` fails."""

    def __init__(self, content, at, error):
        super().__init__(content)
        self.reads, self.at, self.error = 0, at, error

    def read(self, size=-1):
        self.reads += 1
        if self.reads == self.at:
            raise self.error
        return super().read(size)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("error", [OSError("connection lost"), OSError(errno.EIO, "I/O error"), EOFError()])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "clip"])
def test_an_error_of_the_stream_passes_unchanged(clip, capfd, format, error):
    def load(file):
        settings = EncoderSettings(size=32)
        return load_clip(file, settings, 1000) if format == "clip" else load_picture(file, settings)

    content = clip if format == "clip" else saved(Image.fromarray(NOISE), format)
    load(counted := Failing(content, None, None))
    for at in range(1, counted.reads + 1):
        with pytest.raises(type(error)) as raised:
            load(Failing(content, at, error))
        assert raised.value is error
    assert "Traceback" not in capfd.readouterr().err
