"""Decoding pictures as a viewer shows them: upright, in 8-bit sRGB, with transparency on white."""

import warnings
from contextlib import suppress
from typing import IO

import numpy as np
import xxhash
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from lmcore.vision.colours import as_rgb
from lmcore.vision.decoding import Decoded, as_media_error, decoding
from lmcore.vision.geometry import MediaError, Shape, Visual, image_shape
from lmcore.vision.settings import EncoderSettings

MAX_SOURCE_PIXELS = 150_000_000
# Not every format that Pillow knows: EPS, for one, runs a program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
DAMAGED = "the picture is damaged"
HASHED_SIDE = 128  # a hash of every pixel would add a tenth to the time that a photograph takes
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow otherwise gives each photograph fresh memory, and faulting it in takes a third of the time to decode.
Image.core.set_blocks_max(max(Image.core.get_blocks_max(), 8))
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_SOURCE_PIXELS decides
# A PNG's colour profile or XMP may be over the 1 MB that Pillow unpacks. Its limit for all text still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def too_many_pixels() -> MediaError:
    return MediaError(f"it has more pixels than the limit of {MAX_SOURCE_PIXELS:,}")


def load_picture(source: IO[bytes] | Image.Image, settings: EncoderSettings) -> Decoded:
    if isinstance(source, Image.Image):
        with as_media_error(DAMAGED):
            return _decode(source, settings)
    with decoding(source, DAMAGED) as file:
        return _decode(_open(file), settings)


def _open(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except UnidentifiedImageError:
        file.seek(0)
        with suppress(SyntaxError):
            return _JpegWithoutResolution(file)
        raise MediaError(f"it is not a picture in one of the formats {', '.join(FORMATS)}") from None


class _JpegWithoutResolution(JpegImagePlugin.JpegImageFile):
    """Pillow does not recognise a JPEG whose EXIF gives its resolution as very short text."""

    def _read_dpi_from_exif(self) -> None:
        pass


def _decode(picture: Image.Image, settings: EncoderSettings) -> Decoded:
    if picture.width * picture.height > MAX_SOURCE_PIXELS:
        raise too_many_pixels()
    picture.load()
    profile = picture.info.get("icc_profile")
    if (transposition := _exif_transposition(picture)) is not None:
        picture = picture.transpose(transposition)
    shape = image_shape(picture.height, picture.width, settings)
    pixels = resized(as_rgb(picture, profile if isinstance(profile, bytes) else None), shape)
    return Decoded(Visual(shape, pixels[None]), source_hash(picture))


def _exif_transposition(picture: Image.Image) -> Image.Transpose | None:
    """Return what turns the picture upright. `exif_transpose` fails on any other tag of the wrong type."""
    try:
        return TRANSPOSE_BY_ORIENTATION.get(int(picture.getexif().get(ExifTags.Base.Orientation, 1)))
    except Exception:  # broken metadata does not spoil the pixels
        return None


def resized(picture: Image.Image, shape: Shape) -> np.ndarray:
    return np.asarray(picture.resize((shape.width, shape.height), Image.Resampling.BICUBIC))


def source_hash(picture: Image.Image) -> int:
    """Hash a grid of the picture's pixels. Its profile is left out, since copies often lose that."""
    size = min(picture.width, HASHED_SIDE), min(picture.height, HASHED_SIDE)
    return xxhash.xxh3_64_intdigest(as_rgb(picture.resize(size, Image.Resampling.NEAREST)).tobytes())
