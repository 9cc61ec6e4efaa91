"""`lmcore.Embedder`: a model that stays loaded, for items in memory."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lmcore.base.errors import InputError, quoted_names
from lmcore.chat.values import Media, RowError
from lmcore.commands.embed.decoding import decoded
from lmcore.commands.embed.reading import TEXT_ONLY, Undecoded
from lmcore.models.embedding import EmbeddingModel
from lmcore.retrieval.items import Item, Medium
from lmcore.retrieval.rows import ITEM_FIELDS, ItemReader, has_content
from lmcore.runs.finding import find_any_model
from lmcore.sources.files import describe_file
from lmcore.vision.colours import as_rgb
from lmcore.vision.geometry import MediaError

MEDIA_AT_ONCE = 16  # items, whose pixels are held


class Embedder:
    """`model` is an output, a model's folder or a name on the hub."""

    def __init__(self, model: str | os.PathLike[str], device: str = "auto") -> None:
        self._model = EmbeddingModel.load(find_any_model(os.fspath(model)), device)

    def embed(
        self,
        items: Sequence[str | Mapping[str, Any]],
        *,
        query: bool = False,
        instruction: str | None = None,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """Return a unit vector for each item, which is a text, or a dict with `text`, `image` or `video`."""
        if isinstance(items, str | Mapping):
            raise InputError("embed takes a list of items. Put a single one in brackets.")
        model = self._model
        model.check_dimensions(dimensions)
        instruction = model.instruction_for(query, instruction)
        items = list(items)
        step = len(items) if all(isinstance(item, str) for item in items) else MEDIA_AT_ONCE
        vectors = [model.vectors([], dimensions)]
        for start in range(0, len(items), step or 1):
            some = [
                self._read(number, item) for number, item in enumerate(items[start : start + step], start)
            ]
            vectors.append(model.vectors(model.prompter.encode(some, instruction), dimensions))
        return np.concatenate(vectors)

    def _read(self, number: int, given: str | Mapping[str, Any]) -> Item[Medium]:
        try:
            if isinstance(given, Mapping) and (others := given.keys() - set(ITEM_FIELDS)):
                raise RowError(
                    f"it has {quoted_names(others)}, but an item has only `text`, `image` and `video`"
                )
            item = ItemReader().read(_plain(given), "text")
            if not has_content(item):
                raise RowError("it is empty")
            if not item.media:
                return Item(item.text)
            if not (settings := self._model.media_settings):
                raise RowError(f"it has a picture or clip, and {TEXT_ONLY}")
            return decoded(item.with_media(_found), settings)
        except (RowError, MediaError) as error:
            raise InputError(f"Item {number}: {error}.") from None


def _plain(value: Any) -> Any:
    """Return Python's own kinds of path and picture as a table would hold them."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Image.Image):
        upright = ImageOps.exif_transpose(value)
        as_rgb(upright, value.info.get("icc_profile")).save(file := io.BytesIO(), "BMP")
        return file.getvalue()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _found(medium: Media) -> Undecoded:
    kind, value = medium
    try:
        return Undecoded(
            kind, value if isinstance(value, bytes) else describe_file(os.path.abspath(value), value)
        )
    except FileNotFoundError:
        raise RowError(f"there is no file {value!r}") from None
