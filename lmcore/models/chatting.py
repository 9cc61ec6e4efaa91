"""Holding a conversation with a saved model."""

import re
from collections.abc import Callable
from typing import Any

from lmcore.base.errors import InputError
from lmcore.chat.encoder import ChatEncoder, template_of
from lmcore.chat.messages import Chat, Message
from lmcore.chat.values import RowError
from lmcore.models.generate import Sampler, text_inputs


class Conversation:
    def __init__(self, sampler: Sampler, system: str | None = None) -> None:
        if not (template := template_of(sampler.tokenizer)):
            raise InputError(
                f"The model in {sampler.folder} has no chat template. Train it on a source with `kind: chat`, or use "
                "`lmcore generate`."
            )
        self.sampler, self.encoder = sampler, ChatEncoder(sampler.tokenizer, template)
        self.opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.messages: list[Message] = []

    def answer(self, question: str, on_text: Callable[[str], object] = lambda text: None) -> str:
        """Return the model's answer, and give `on_text` each piece of it as it is written."""
        if re.search("[\ud800-\udfff]", "".join([question, *(turn["content"] for turn in self.opening)])):
            raise InputError("The message is not valid UTF-8. Convert it, or set the terminal to UTF-8.")
        self.messages.append({"role": "user", "content": question})
        ids = self._prompt()
        # The oldest exchanges go, once there is no room for an answer.
        while (
            len(ids) + min(self.sampler.max_tokens, self.sampler.context / 2) > self.sampler.context
            and self.messages[1:]
        ):
            del self.messages[:2]
            ids = self._prompt()
        stream = _Stream(self.sampler, on_text)
        self.sampler.generate(
            text_inputs(ids), default_temperature=0, stop_ids=self.encoder.end_ids, streamer=stream
        )
        self.messages.append({"role": "assistant", "content": stream.shown})
        return stream.shown

    def _prompt(self) -> list[int]:
        try:
            return self.encoder.prompt_ids(Chat(self.opening + self.messages, []))
        except RowError as error:
            raise InputError(f"The conversation cannot go on, since {error}.") from None


class _Stream:
    """A streamer for `generate`. transformers' own waits for a space, and prints to the terminal itself."""

    def __init__(self, sampler: Sampler, on_text: Callable[[str], object]) -> None:
        self.decode, self.on_text = sampler.tokenizer.decode, on_text
        self.ids: list[int] | None = None  # until the prompt has been given
        self.shown = ""

    def put(self, ids: Any) -> None:
        self.ids = [] if self.ids is None else self.ids + ids.flatten().tolist()
        self._show(self.decode(self.ids).rstrip("\ufffd"))  # the rest of a character may follow

    def end(self) -> None:
        self._show(self.decode(self.ids or []))

    def _show(self, text: str) -> None:
        if new := text.lstrip()[len(self.shown) :]:
            self.shown += new
            self.on_text(new)
