"""Any picture's colours as 8-bit sRGB, with transparency on white."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

MODE_OF_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
SRGB_TOLERANCE = 2  # levels of 255; the many profiles that stand for sRGB round differently


def as_rgb(picture: Image.Image, profile: bytes | None = None) -> Image.Image:
    """Return the picture in RGB. `profile` is an ICC profile that says what its values mean."""
    if picture.mode.startswith(("I", "F")):
        picture = _as_8_bits(picture)
    if profile:
        picture = _in_srgb(picture, profile)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _as_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow would clip the levels at 255, and turn most of a 16-bit picture white."""
    levels = np.asarray(picture)
    # Only I;16 says what white is.
    usual = {"F": (1, 255), "I": (255,)}.get(picture.mode, ())
    brightest = levels[np.isfinite(levels)].max(initial=0) if picture.mode == "F" else levels.max()
    white = next((top for top in (*usual, 65535) if brightest <= top), brightest)
    grey = np.rint(np.clip(np.nan_to_num(levels.astype(np.float32)), 0, white) * (255 / white))
    grey[levels == picture.info.get("transparency", -1)] = 255
    return Image.fromarray(grey.astype(np.uint8))


def _in_srgb(picture: Image.Image, profile: bytes) -> Image.Image:
    transform = _transform_to_srgb(profile)
    if transform is None or transform.input_mode != _colour_mode(picture):
        return picture
    alpha = None
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        alpha = picture.getchannel("A")
    if picture.mode != transform.input_mode:
        picture = picture.convert(transform.input_mode)
    converted = transform.apply(picture)
    if alpha:
        converted.putalpha(alpha)
    return converted


def _colour_mode(picture: Image.Image) -> str:
    """The mode of the picture's colours, without its alpha or palette."""
    if picture.mode in ("1", "L", "LA"):
        return "L"
    return picture.mode if picture.mode in ("CMYK", "LAB") else "RGB"


@functools.lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB already, and for a broken one, which viewers pass over too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = MODE_OF_SPACE[source.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError, ValueError, KeyError):
        return None
    # A profile's name may say anything, so see what it does to a grid of colours.
    grid = (np.indices((16, 16, 16)).reshape(3, 1, -1).T * 17).astype(np.uint8)
    probe = Image.fromarray(grid).convert(mode)
    shift = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(shift).max() > SRGB_TOLERANCE else None
