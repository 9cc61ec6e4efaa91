"""The keys of a row, a message or an item that hold neither its text nor its media.

Flags for the loss are obeyed. A key that would change the sample in another way is refused, and the rest
are listed as not used.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lmcore.chat.values import describe
from lmcore.sources.readers.fields import fold

# Keys that turn the loss on or off, spelled as `fold` leaves them.
LOSS_FLAGS = {"weight", "loss", "loss weight", "loss scale", "loss mask", "train", "training", "trainable"}
MESSAGE_LOSS_FLAGS = LOSS_FLAGS | {"label"}  # in a row, a label is a class
FLAG_WORDS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}

# Why a key is refused. Each completes "the row has KEY, which ...".
PART_OF_CLIP = "asks for a part of a clip, but lmcore takes whole clips. Cut the clip first"
FRAMES = "chooses a clip's frames, which lmcore does for all clips alike. Set vision.fps or vision.groups"
SIZE = "sets a size, which lmcore does for all media alike. Set vision.max_pixels or vision.size"
TOOLS = "is for calling tools, which lmcore does not lay out. Write the calls into the text"
OUTSIDE = "holds a part of the conversation outside the turns' content. Move it there"
PART_OF_TURN = "chooses which text is trained on. lmcore takes `weight`, 0 or 1, on an assistant's whole turn"
UNKNOWN = "is not a key that lmcore can obey"


def _folded(names: str) -> list[str]:
    return [fold(name) for name in names.split()]


def _with_reason(names: str, reason: str) -> dict[str, str]:
    return dict.fromkeys(_folded(names), reason)


# The names are those of qwen-vl-utils, transformers, OpenAI, Ollama, axolotl, ms-swift and LLaMA-Factory.
CLIP_KEYS = _with_reason("video_start video_end", PART_OF_CLIP) | _with_reason(
    "fps video_fps sample_fps nframes num_frames min_frames max_frames frames_indices", FRAMES
)
PICTURE_KEYS = _with_reason(
    "min_pixels max_pixels total_pixels resized_height resized_width image_max_pixels image_min_pixels "
    "video_max_pixels video_min_pixels mm_processor_kwargs",
    SIZE,
)
FILE_OPTIONS = CLIP_KEYS | PICTURE_KEYS | _with_reason("detail", SIZE)
ROW_KEYS = (
    _with_reason("tools functions tool_calls function_call", TOOLS)
    | _with_reason("history", OUTSIDE)
    | _with_reason("chat_template_kwargs", UNKNOWN)
)
MESSAGE_KEYS = (
    ROW_KEYS
    | CLIP_KEYS
    | PICTURE_KEYS
    | _with_reason("tool_call tool_call_id tool_responses", TOOLS)
    | _with_reason("image images image_url video videos video_url audio audios text value", OUTSIDE)
    | _with_reason("reasoning reasoning_content thinking refusal", OUTSIDE)
    | _with_reason("mask masked train_detail training_detail", PART_OF_TURN)
)
# An item is little more than its options, so there any key is refused but those that only describe it.
DESCRIBING_KEYS = _folded(
    "id uuid name file_name filename mime_type media_type format cache_control annotations"
)
# With these values a key asks for what happens anyway. A CSV cell gives them as text.
DEFAULT_VALUES = {
    "video start": ("0", "0.0"),
    "detail": ("auto", "high"),
    **dict.fromkeys(("mask", "masked"), ("false",)),
    **dict.fromkeys(ROW_KEYS, ("[]", "{}", "null")),
}


@dataclass
class OtherKeys:
    """Collects the refused and the unused keys of one row. Its methods take only keys that have a value."""

    refusals: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def check_row(self, fields: Mapping[str, Any], kinds: set[str]) -> bool:
        """Return whether the row's answers are trained on. `kinds` are those of its media."""
        refused = ROW_KEYS | (PICTURE_KEYS if kinds else {}) | (CLIP_KEYS if "video" in kinds else {})
        for key, value in fields.items():
            if reason := refused.get(fold(key)):
                self._refuse("the row", key, value, reason)
        return self.is_trained(fields)

    def is_trained(self, row: Mapping[str, Any]) -> bool:
        return all(self._loss_flags("the row", row, LOSS_FLAGS).values())

    def check_message(self, fields: Mapping[str, Any], role: str) -> bool:
        """Return whether the turn is trained on, if it is an answer."""
        where = f"a turn by the {role}"
        flags = self._loss_flags(where, fields, MESSAGE_LOSS_FLAGS)
        for key, value in fields.items():
            if reason := MESSAGE_KEYS.get(fold(key)):
                self._refuse(where, key, value, reason)
            elif key not in flags:
                self.unused.append(f"{key} (in a message)")
            elif flags[key] and role != "assistant":
                self._refuse(where, key, value, "asks for loss on it, but loss falls only on answers")
        return all(flags.values())

    def check_item(self, fields: Mapping[str, Any], kind: str) -> None:
        for key, value in fields.items():
            if fold(key) in DESCRIBING_KEYS:
                continue
            reason = PART_OF_TURN if fold(key) in LOSS_FLAGS else FILE_OPTIONS.get(fold(key))
            self._refuse(f"its {kind}", key, value, reason or UNKNOWN)

    def check_file(self, fields: Mapping[str, Any], kind: str) -> None:
        """Check a picture or clip that is given as a mapping, whose other keys may describe its file."""
        for key, value in fields.items():
            if reason := FILE_OPTIONS.get(fold(key)):
                self._refuse(f"its {kind}", key, value, reason)

    def _loss_flags(self, where: str, fields: Mapping[str, Any], names: set[str]) -> dict[str, bool]:
        flags = {}
        for key, value in fields.items():
            if fold(key) not in names:
                continue
            if _as_word(value) in FLAG_WORDS:
                flags[key] = FLAG_WORDS[_as_word(value)]
            else:
                self._refuse(where, key, value, "lmcore takes only as 0 (no loss) or 1")
        return flags

    def _refuse(self, where: str, key: str, value: Any, reason: str) -> None:
        if _as_word(value) not in DEFAULT_VALUES.get(fold(key), ()):
            self.refusals.append(
                f"{where} has {key[:40]!r} ({describe(value)}), which {reason}. "
                "If the key is only a note, remove it"
            )


def _as_word(value: Any) -> str:
    return str(value).strip().lower()
