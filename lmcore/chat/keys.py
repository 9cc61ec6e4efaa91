"""The keys of a row, a message or an item that hold neither its text nor its media.

Flags for the loss are obeyed. A key that would change the sample in another way is refused, and the rest
are listed as not used.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lmcore.chat.values import described
from lmcore.sources.readers.fields import fold

LOSS_FLAGS = {"weight", "loss", "loss weight", "loss scale", "loss mask", "train", "training", "trainable"}
MESSAGE_LOSS_FLAGS = LOSS_FLAGS | {"label"}  # in a row, a label is a class
FLAG_WORDS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}

PART_OF_CLIP = "asks for a part of a clip, but lmcore takes whole clips. Cut the clip first"
FRAMES = "chooses a clip's frames, which lmcore does for all clips alike. Set vision.fps or vision.groups"
SIZE = "sets a size, which lmcore does for all media alike. Set vision.max_pixels or vision.size"
TOOLS = "is for calling tools, which lmcore does not lay out. Write the calls into the text"
OUTSIDE = "holds a part of the conversation outside the turns' content. Move it there"
PART_OF_TURN = "chooses which text is trained on. lmcore takes `weight`, 0 or 1, on an assistant's whole turn"
UNKNOWN = "is not a key that lmcore can obey"


def _each(names: str, reason: str) -> dict[str, str]:
    return dict.fromkeys(map(fold, names.split()), reason)


# The names are those of qwen-vl-utils, transformers, OpenAI, Ollama, axolotl, ms-swift and LLaMA-Factory.
CLIP_KEYS = _each("video_start video_end", PART_OF_CLIP) | _each(
    "fps video_fps sample_fps nframes num_frames min_frames max_frames frames_indices", FRAMES
)
PICTURE_KEYS = _each(
    "min_pixels max_pixels total_pixels resized_height resized_width image_max_pixels image_min_pixels "
    "video_max_pixels video_min_pixels mm_processor_kwargs",
    SIZE,
)
FILE_OPTIONS = CLIP_KEYS | PICTURE_KEYS | _each("detail", SIZE)
ROW_KEYS = (
    _each("tools functions tool_calls function_call", TOOLS)
    | _each("history", OUTSIDE)
    | _each("chat_template_kwargs", UNKNOWN)
)
MESSAGE_KEYS = (
    ROW_KEYS
    | CLIP_KEYS
    | PICTURE_KEYS
    | _each("tool_call tool_call_id tool_responses", TOOLS)
    | _each("image images image_url video videos video_url audio audios text value", OUTSIDE)
    | _each("reasoning reasoning_content thinking refusal", OUTSIDE)
    | _each("mask masked train_detail training_detail", PART_OF_TURN)
)
# An item is little more than its options, so there any key is refused but those that only describe it.
DESCRIBING_KEYS = {
    "id",
    "uuid",
    "name",
    "file name",
    "filename",
    "mime type",
    "media type",
    "format",
    "cache control",
    "annotations",
}
# With these values a key asks for what happens anyway. A CSV cell gives them as text.
NO_CHANGE = {
    "video start": ("0", "0.0"),
    "detail": ("auto", "high"),
    **dict.fromkeys(("mask", "masked"), ("false",)),
    **dict.fromkeys(ROW_KEYS, ("[]", "{}", "null")),
}


@dataclass
class OtherKeys:
    """Collects what one row's other keys come to. Each method takes only keys that have a value."""

    refusals: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def of_row(self, fields: Mapping[str, Any], kinds: set[str]) -> bool:
        """Return whether the row's answers are trained on. `kinds` are those of its media."""
        refused = ROW_KEYS | (PICTURE_KEYS if kinds else {}) | (CLIP_KEYS if "video" in kinds else {})
        for key, value in fields.items():
            if reason := refused.get(fold(key)):
                self._refuse("the row", key, value, reason)
        return all(self._flags("the row", fields, LOSS_FLAGS).values())

    def of_message(self, fields: Mapping[str, Any], role: str) -> bool:
        """Return whether the turn is trained on, if it is an answer."""
        where = f"a turn by the {role}"
        flags = self._flags(where, fields, MESSAGE_LOSS_FLAGS)
        for key, value in fields.items():
            if reason := MESSAGE_KEYS.get(fold(key)):
                self._refuse(where, key, value, reason)
            elif key not in flags:
                self.unused.append(f"{key} (in a message)")
            elif flags[key] and role != "assistant":
                self._refuse(where, key, value, "asks for loss on it, but loss falls only on answers")
        return all(flags.values())

    def of_item(self, fields: Mapping[str, Any], kind: str) -> None:
        for key, value in fields.items():
            if fold(key) in DESCRIBING_KEYS:
                continue
            reason = PART_OF_TURN if fold(key) in LOSS_FLAGS else FILE_OPTIONS.get(fold(key))
            self._refuse(f"its {kind}", key, value, reason or UNKNOWN)

    def of_file(self, fields: Mapping[str, Any], kind: str) -> None:
        """For a picture or clip given as a mapping, which may also describe its file."""
        for key, value in fields.items():
            if reason := FILE_OPTIONS.get(fold(key)):
                self._refuse(f"its {kind}", key, value, reason)

    def _flags(self, where: str, fields: Mapping[str, Any], names: set[str]) -> dict[str, bool]:
        flags = {}
        for key, value in fields.items():
            if fold(key) not in names:
                continue
            if _word(value) in FLAG_WORDS:
                flags[key] = FLAG_WORDS[_word(value)]
            else:
                self._refuse(where, key, value, "lmcore takes only as 0 (no loss) or 1")
        return flags

    def _refuse(self, where: str, key: str, value: Any, reason: str) -> None:
        if _word(value) not in NO_CHANGE.get(fold(key), ()):
            self.refusals.append(
                f"{where} has {key[:40]!r} ({described(value)}), which {reason}. "
                "If the key is only a note, remove it"
            )


def _word(value: Any) -> str:
    return str(value).strip().lower()
