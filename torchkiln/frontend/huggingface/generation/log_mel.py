"""Whisper's front end, from samples to log-mel frames, and how its transcripts open."""

import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from torchkiln.common.generation import Speech
from torchkiln.frontend.huggingface.checkpoint import beside, file_beside

_DECADES = 8  # Of power, below the recording's loudest, that are kept.
_TIMESTAMPS, _MULTILINGUAL_VOCABULARY = 1501, 51865  # In Whisper's vocabulary, which they end.


def takes_audio(model: Any) -> bool:
    config = model.generation_config
    return model.main_input_name == "input_features" and hasattr(config, "no_timestamps_token_id")


def complete_config(model: Any, tokenizer: Any) -> None:
    """Fills in the generation config of an older fine-tune, which has only `forced_decoder_ids`."""
    config = model.generation_config
    if model.config.model_type != "whisper" or takes_audio(model):
        return
    known = tokenizer.get_vocab() if tokenizer else {}
    config.no_timestamps_token_id = known.get(
        "<|notimestamps|>", model.config.vocab_size - _TIMESTAMPS - 1
    )
    if getattr(config, "forced_decoder_ids", None) is None:
        config.forced_decoder_ids = _forced_in_config_file(model)
    languages = {name: known[name] for code in LANGUAGES if (name := f"<|{code}|>") in known}
    is_multilingual = model.config.vocab_size >= _MULTILINGUAL_VOCABULARY
    if languages and is_multilingual and not hasattr(config, "lang_to_id"):
        config.lang_to_id = languages


def _forced_in_config_file(model: Any) -> Any:
    path = file_beside(model, "config.json")
    saved = json.loads(Path(path).read_bytes()) if path else {}
    return getattr(model.config, "forced_decoder_ids", saved.get("forced_decoder_ids"))


def extractor_for(model: Any) -> Any:
    kind = transformers.WhisperFeatureExtractor
    return beside(model, kind.from_pretrained) or kind(model.config.num_mel_bins)


class LogMel(nn.Module):
    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self._size, self._hop = size, _ = extractor.n_fft, extractor.hop_length
        times = torch.arange(size, dtype=torch.float64)
        angles = times[:, None] * times[: size // 2 + 1] * (2 * math.pi / size)
        window = torch.hann_window(size, dtype=torch.float64)[:, None]
        self.cosines = nn.Buffer((window * angles.cos()).float())
        self.sines = nn.Buffer((window * angles.sin()).float())
        self.filters = nn.Buffer(torch.tensor(extractor.mel_filters, dtype=torch.float32))

    def forward(self, samples: torch.Tensor) -> dict[str, torch.Tensor]:
        last = samples.size(0) - 1
        starts = torch.arange(samples.size(0) // self._hop) * self._hop - self._size // 2
        reflected = last - (last - (starts[:, None] + torch.arange(self._size)).abs()).abs()
        frames = functional.embedding(reflected, samples[:, None])[..., 0]
        power = (frames @ self.cosines).square() + (frames @ self.sines).square()
        levels = (power @ self.filters).clamp(min=1e-10).log10()
        levels = torch.maximum(levels, levels.max() - _DECADES)
        return {"input_features": (levels.T[None] + 4) / 4}


def speech_of(model: Any, extractor: Any, encoded_length: int) -> Speech:
    config = model.generation_config
    return Speech(
        sampling_rate=extractor.sampling_rate,
        hop=extractor.hop_length,
        frames=extractor.nb_max_frames,
        frames_per_timestamp=extractor.nb_max_frames // encoded_length,
        opening=_opening(model),
        languages=sorted(getattr(config, "lang_to_id", {}).values()),
        no_timestamps=config.no_timestamps_token_id,
        latest_first_timestamp=getattr(config, "max_initial_timestamp_index", None),
        language_codes=dict(TO_LANGUAGE_CODE),
    )


def _opening(model: Any) -> list[int | None]:
    """Returns the tokens that open a transcript.

    It asks the model, with a detector that names no language, so that the model's own rules apply.
    """
    config, unknown = transformers.GenerationConfig(), -1
    vars(config).update(vars(model.generation_config), return_timestamps=True)
    model.detect_language = lambda **_: torch.tensor([unknown])
    (tokens,) = model._retrieve_init_tokens(None, 1, config, model.config, 0, {}).tolist()
    del model.detect_language
    return [None if token == unknown else token for token in tokens]
