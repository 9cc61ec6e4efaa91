"""Decoding an item's pictures and clips."""

import io

from lmcore.chat.names import public_name
from lmcore.commands.embed.reading import Undecoded
from lmcore.retrieval.items import Item, Medium
from lmcore.sources.files import InputFile
from lmcore.vision.geometry import MediaError
from lmcore.vision.layout import max_clip_tokens
from lmcore.vision.media import decode, pixel_hash
from lmcore.vision.settings import EncoderSettings


def decoded(item: Item[Undecoded], settings: EncoderSettings) -> Item[Medium]:
    """Return the item with its pixels, or raise a MediaError that names the file."""
    max_tokens = max_clip_tokens([], [medium.kind for medium in item.media], settings)

    def convert(medium: Undecoded) -> Medium:
        kind, content = medium
        try:
            with content.open() if isinstance(content, InputFile) else io.BytesIO(content) as file:
                visual = decode(file, kind, settings, max_tokens).visual
        except MediaError as error:
            name = public_name(content.name) if isinstance(content, InputFile) else f"its {kind}"
            raise MediaError(f"{name}: {error}") from None
        return Medium(visual.shape, pixel_hash(visual), lambda: visual)

    return item.with_media(convert)
