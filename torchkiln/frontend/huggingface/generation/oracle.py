"""transformers' own generation, to verify a module against."""

import contextlib
import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.frontend.float64 import InDouble


@dataclass(frozen=True)
class Oracle:
    model: Any
    extractor: Any = None  # If it listens.
    tokenizer: Any = None

    def _inputs(self, prompt: np.ndarray) -> torch.Tensor:
        if self.extractor is None:
            return torch.tensor(prompt)[None]
        rate = self.extractor.sampling_rate
        heard = self.extractor(prompt, sampling_rate=rate, return_tensors="pt")
        return heard.input_features.to(self.model.dtype)

    def greedy(self, prompt: np.ndarray, count: int, beams: int = 1) -> list[int]:
        config = copy.deepcopy(self.model.generation_config)
        vars(config).update(do_sample=False, max_new_tokens=count, stop_strings=None)
        vars(config).update(num_beams=beams, num_return_sequences=1)
        vars(config).update(cache_implementation=None, return_dict_in_generate=False)
        if self.extractor:
            config.return_timestamps = False
        inputs = self._inputs(prompt)
        # Otherwise a token that is also the padding would be hidden.
        mask = {} if self.extractor else {"attention_mask": torch.ones_like(inputs)}
        with quiet_torch(), torch.no_grad():
            (tokens,) = self.model.generate(inputs, generation_config=config, **mask).tolist()
        given = 0 if self.extractor else 1 if self.model.config.is_encoder_decoder else len(prompt)
        return tokens[given:][:count]  # Whisper's limit is for each segment.

    def logits(self, prompt: np.ndarray, tokens: list[int], *, f64: bool = False) -> np.ndarray:
        """Returns the logits after each of the decoder's `tokens`, from one call without a
        cache.
        """
        ids, has_encoder = torch.tensor([tokens]), self.model.config.is_encoder_decoder
        inputs = {"decoder_input_ids": ids} if has_encoder else {}
        first = self._inputs(prompt) if has_encoder else ids
        with quiet_torch(), torch.no_grad(), InDouble() if f64 else contextlib.nullcontext():
            logits = self.model(first, **inputs, use_cache=False, return_dict=True).logits[0]
        return (logits if f64 else logits.float()).numpy()
