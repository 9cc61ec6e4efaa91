"""Sampling text from a trained model."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from lmcore.base.errors import InputError
from lmcore.runs.run import LATEST_MODEL
from lmcore.storage.store import open_store
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.training.models import auto_class, choose_device
from lmcore.training.vision_model import has_vision
from lmcore.vision.layout import TURN_END
from lmcore.vision.tensors import Sample


def find_model(output: str | Path) -> Path:
    """Takes an output, a run or a model's own folder."""
    store = open_store(output)
    for name in (store.target(LATEST_MODEL), "."):
        if store.exists(os.path.normpath(f"{name}/config.json")):
            return Path(store.fetch(name)).resolve()
    raise InputError(f"There is no finished model in {output}. Train one with `lmcore run RECIPE`.")


class Sampler:
    def __init__(
        self,
        output: str | Path,
        max_tokens: int = 200,
        temperature: float | None = None,
        top_k: int = 50,
        seed: int | None = None,
        device: str = "auto",
    ) -> None:
        """Temperature 0 is greedy. By default, answers are greedy and continuations are not."""
        self.max_tokens, self.temperature, self.top_k, self.seed = max_tokens, temperature, top_k, seed
        self.folder = find_model(output)
        self.tokenizer = load_tokenizer(self.folder)
        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        self.has_vision = has_vision(config)
        self.model = (
            auto_class(config).from_pretrained(self.folder, trust_remote_code=False).to(choose_device(device))
        )

    def complete(self, prompt: str = "") -> str:
        """What the model writes after `prompt`, up to the end of a document."""
        tokenizer = self.tokenizer
        ids = tokenizer.begin_ids + tokenizer.encode(prompt, add_special_tokens=False, parse_special=False)
        ids = ids or [tokenizer.end_of_text or 0]  # what follows the end of a document is the start of one
        inputs = {
            "input_ids": torch.tensor([ids]),
            "attention_mask": torch.ones(1, len(ids), dtype=torch.long),
        }
        written = self._write(inputs, [], 0.8, at_least=0 if prompt else 1)
        # Some decoders drop the space that starts a text, so the prompt is decoded with it and then cut off.
        whole, start = tokenizer.decode(ids + written), tokenizer.decode(ids)
        return whole.removeprefix(start) if whole.startswith(start) else tokenizer.decode(written)

    def answer(
        self, prompt: str = "", image: str | Path | None = None, video: str | Path | None = None
    ) -> str:
        """A vision model's turn, after inputs made with the settings that it was trained on."""
        from lmcore.vision.encoder import VisionEncoder
        from lmcore.vision.processor_files import SETTINGS_FILE

        if not self.has_vision:
            raise InputError(f"The model in {self.folder} reads only text, so it takes no picture or clip.")
        if (image and video) or not (image or video or prompt):
            raise InputError("Give this model one --image or one --video, or a --prompt alone.")
        saved = self.folder / SETTINGS_FILE
        settings = json.loads(saved.read_bytes()) if saved.exists() else {}
        encoder = VisionEncoder(self.tokenizer, **settings | {"append_end_of_text": False})
        if image or video:
            sample = encoder.image(image, prompt) if image else encoder.video(video or "", prompt=prompt)
        else:
            sample = encoder.text(prompt, instruction=encoder.settings.instruction or "")
        return self.reply(sample)

    def reply(self, question: Sample) -> str:
        inputs = question.model_inputs()
        # Generation keeps a plain count in a first row, before time, height and width.
        inputs["position_ids"] = torch.cat(
            [inputs["attention_mask"].cumsum(1)[None] - 1, inputs["position_ids"]]
        )
        written = self._write(inputs, [self.tokenizer.token_id(TURN_END)], 0, never=question.pads[:2])
        return self.tokenizer.decode(written)

    def _write(
        self,
        inputs: dict[str, torch.Tensor],
        stops: list[int],
        usual_temperature: float,
        at_least: int = 0,
        never: Sequence[int] = (),
    ) -> list[int]:
        length, end = inputs["input_ids"].shape[1], self.tokenizer.end_of_text
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        if length >= limit:
            raise InputError(f"The prompt has {length} tokens, but this model takes fewer than {limit}.")
        torch.manual_seed(self.seed) if self.seed is not None else torch.seed()
        temperature = usual_temperature if self.temperature is None else self.temperature
        sampling: dict[str, Any] = {"temperature": temperature, "top_k": self.top_k} if temperature else {}
        own = self.model.generation_config.eos_token_id
        ends = [end, *stops, *(own if isinstance(own, list) else [own])]
        unused = range(self.tokenizer.vocab_size, len(self.model.get_input_embeddings().weight))
        return self.model.generate(
            **{name: tensor.to(self.model.device) for name, tensor in inputs.items()},
            max_new_tokens=min(self.max_tokens, limit - length),
            min_new_tokens=at_least,
            do_sample=temperature > 0,
            eos_token_id=[id for id in ends if id is not None] or None,
            pad_token_id=end,
            suppress_tokens=[*never, *unused] or None,
            **sampling,
        )[0, length:].tolist()
