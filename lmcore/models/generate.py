"""Sampling text from a trained model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from lmcore.base.errors import InputError
from lmcore.models.building import eos_token_ids
from lmcore.models.configs import CONVENTIONS, context_of, has_vision
from lmcore.models.loading import load_on
from lmcore.runs.finding import find_model
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.vision.layout import TURN_END
from lmcore.vision.tensors import Sample


def text_inputs(ids: list[int]) -> dict[str, torch.Tensor]:
    """Return a model's arguments for one prompt of text."""
    input_ids = torch.tensor([ids])
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


@dataclass
class Sampler:
    """Generates text with a saved model. Temperature 0 is greedy, which by default only answers are."""

    output: str | Path
    max_tokens: int = 200
    temperature: float | None = None
    top_k: int = 50
    seed: int | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        self.folder = find_model(self.output)
        self.tokenizer = load_tokenizer(self.folder)
        self.model = load_on(self.device, self.folder)
        if getattr(self.model.config, CONVENTIONS, None):
            raise InputError(
                f"The model in {self.output} was trained on pairs, and writes nothing. Use `lmcore embed`."
            )
        self.has_vision = has_vision(self.model.config)
        self.context = context_of(self.model.config)

    def complete(self, prompt: str = "") -> str:
        """Return what the model writes after `prompt`, up to the end of a document."""
        tokenizer = self.tokenizer
        ids = tokenizer.begin_ids + tokenizer.encode(prompt, add_special_tokens=False, parse_special=False)
        ids = ids or [tokenizer.end_of_text or 0]  # what follows the end of a document is the start of one
        new_ids = self.generate(text_inputs(ids), default_temperature=0.8, min_tokens=0 if prompt else 1)
        # Some decoders drop the space that starts a text, so the prompt is decoded with it and then cut off.
        whole, start = tokenizer.decode(ids + new_ids), tokenizer.decode(ids)
        return whole.removeprefix(start) if whole.startswith(start) else tokenizer.decode(new_ids)

    def answer(
        self, prompt: str = "", image: str | Path | None = None, video: str | Path | None = None
    ) -> str:
        """Return a vision model's answer. The inputs are encoded with the settings that it was trained on."""
        from lmcore.vision.encoder import VisionEncoder
        from lmcore.vision.processor_files import SETTINGS_FILE

        if not self.has_vision:
            raise InputError(f"The model in {self.folder} reads only text, so it takes no picture or clip.")
        if (image and video) or not (image or video or prompt):
            raise InputError("Give this model one --image or one --video, or a --prompt alone.")
        saved = self.folder / SETTINGS_FILE
        settings = json.loads(saved.read_bytes()) if saved.exists() else {}
        encoder = VisionEncoder(self.tokenizer, **settings | {"append_end_of_text": False})
        if image:
            sample = encoder.image(image, prompt)
        elif video:
            sample = encoder.video(video, prompt=prompt)
        else:
            sample = encoder.text(prompt, instruction=encoder.settings.instruction or "")
        return self.reply(sample)

    def reply(self, question: Sample) -> str:
        """Return the model's turn after a question that is already encoded."""
        inputs = question.model_inputs()
        # Generation keeps a plain count in a first row, before time, height and width.
        text_positions = inputs["attention_mask"].cumsum(1)[None] - 1
        inputs["position_ids"] = torch.cat([text_positions, inputs["position_ids"]])
        stop_ids = [self.tokenizer.token_id(TURN_END)]
        new_ids = self.generate(
            inputs, default_temperature=0, stop_ids=stop_ids, banned_ids=question.pads[:2]
        )
        return self.tokenizer.decode(new_ids)

    def generate(
        self,
        inputs: dict[str, torch.Tensor],
        default_temperature: float,
        min_tokens: int = 0,
        stop_ids: Sequence[int] = (),
        banned_ids: Sequence[int] = (),
        streamer: object = None,
    ) -> list[int]:
        """Return the ids that the model writes after `inputs`."""
        length, limit = inputs["input_ids"].shape[1], self.context
        if length >= limit:
            raise InputError(f"The prompt has {length} tokens, but this model takes fewer than {limit}.")
        if self.seed is None:
            torch.seed()
        else:
            torch.manual_seed(self.seed)
        temperature = default_temperature if self.temperature is None else self.temperature
        sampling = {"temperature": temperature, "top_k": self.top_k} if temperature else {}
        end_ids = [self.tokenizer.end_of_text, *stop_ids, *eos_token_ids(self.model)]
        padding_ids = range(self.tokenizer.vocab_size, len(self.model.get_input_embeddings().weight))
        return self.model.generate(
            **{name: tensor.to(self.model.device) for name, tensor in inputs.items()},
            max_new_tokens=min(self.max_tokens, limit - length),
            min_new_tokens=min_tokens,
            do_sample=temperature > 0,
            eos_token_id=[id for id in end_ids if id is not None] or None,
            pad_token_id=self.tokenizer.end_of_text,
            suppress_tokens=[*banned_ids, *padding_ids] or None,
            streamer=streamer,
            **sampling,
        )[0, length:].tolist()
