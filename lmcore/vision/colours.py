"""Converting any picture's colours to 8-bit sRGB, with transparency on white."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

MODE_BY_COLOUR_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
SRGB_TOLERANCE = 2  # levels of 255; the many profiles that stand for sRGB round differently


def as_rgb(picture: Image.Image, profile: bytes | None = None) -> Image.Image:
    """Return the picture in RGB. `profile` is an ICC profile that says what its values mean."""
    if picture.mode.startswith(("I", "F")):
        picture = _to_8_bits(picture)
    if profile:
        picture = _to_srgb(picture, profile)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Scale a 16-bit, 32-bit or float picture to 8 bits. Pillow would clip it, and turn most of it white."""
    levels = np.asarray(picture)
    # Only the mode I;16 says which level is white. For the others, take the lowest usual one that fits.
    white_levels = {"F": (1, 255), "I": (255,)}.get(picture.mode, ())
    brightest = levels[np.isfinite(levels)].max(initial=0) if picture.mode == "F" else levels.max()
    white = next((level for level in (*white_levels, 65535) if brightest <= level), brightest)
    grey = np.rint(np.clip(np.nan_to_num(levels.astype(np.float32)), 0, white) * (255 / white))
    grey[levels == picture.info.get("transparency", -1)] = 255
    return Image.fromarray(grey.astype(np.uint8))


def _to_srgb(picture: Image.Image, profile: bytes) -> Image.Image:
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
    """Return the mode of the picture's colours, without its alpha or palette."""
    if picture.mode in ("1", "L", "LA"):
        return "L"
    return picture.mode if picture.mode in ("CMYK", "LAB") else "RGB"


@functools.lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform, or None if the profile is sRGB already or is broken, as viewers ignore it then."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = MODE_BY_COLOUR_SPACE[source.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError, ValueError, KeyError):
        return None
    # A profile's name may say anything, so see what it does to a grid of colours.
    grid = (np.indices((16, 16, 16)).reshape(3, 1, -1).T * 17).astype(np.uint8)
    probe = Image.fromarray(grid).convert(mode)
    shift = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(shift).max() > SRGB_TOLERANCE else None
