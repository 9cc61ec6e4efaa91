"""Pictures as people see them: upright, in 8-bit RGB, with transparency on white."""

import warnings
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lmcore.vision.geometry import MediaError, Shape, Visual, image_shape
from lmcore.vision.settings import EncoderSettings

MAX_SOURCE_PIXELS = 150_000_000
# Not every format that Pillow knows: EPS, for one, runs a program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")

# Pillow otherwise gives each photograph fresh memory, and faulting it in takes a third of the time to decode.
Image.core.set_blocks_max(max(Image.core.get_blocks_max(), 8))
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_SOURCE_PIXELS decides


def too_many_pixels() -> MediaError:
    return MediaError(f"it has more pixels than the limit of {MAX_SOURCE_PIXELS:,}")


def load_picture(source: IO[bytes] | Image.Image, settings: EncoderSettings) -> Visual:
    try:
        picture = source.copy() if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS)
        if picture.width * picture.height > MAX_SOURCE_PIXELS:
            raise too_many_pixels()
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        picture = as_rgb(picture)
    except MediaError:
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except UnidentifiedImageError:
        raise MediaError(f"it is not a picture in one of the formats {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        if getattr(error, "errno", None):
            raise
        raise MediaError(f"the picture is damaged ({error})") from None
    shape = image_shape(picture.height, picture.width, settings)
    return Visual(shape, resized(picture, shape)[None])


def resized(picture: Image.Image, shape: Shape) -> np.ndarray:
    return np.asarray(picture.resize((shape.width, shape.height), Image.Resampling.BICUBIC))


def as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        # Pillow would clip these at 255, and turn most of a 16-bit picture white.
        levels = np.asarray(picture)
        # Only I;16 says what white is.
        usual = {"F": (1, 255), "I": (255,)}.get(picture.mode, ())
        white = next((top for top in (*usual, 65535) if levels.max() <= top), levels.max())
        grey = np.rint(np.clip(np.nan_to_num(levels.astype(np.float32)), 0, white) * (255 / white))
        grey[levels == picture.info.get("transparency", -1)] = 255
        picture = Image.fromarray(grey.astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
