"""Which entry points a model gets, and what its file says about generating."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim
from transformers import cache_utils

from torchkiln.common import generation as names
from torchkiln.common.errors import KilnError, summarize
from torchkiln.common.generation import MOST_AUDIO_SECONDS, MOST_BATCH, Generation, Paging, Settings
from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.frontend.huggingface.generation import checkpoint, log_mel
from torchkiln.frontend.huggingface.generation.caches import takes_static_cache, why_unfit
from torchkiln.frontend.huggingface.generation.context import context_for, fix_rotary_frequencies
from torchkiln.frontend.huggingface.generation.examples import TYPICAL_PROMPT, tokens, up_to
from torchkiln.frontend.huggingface.generation.oracle import Oracle
from torchkiln.frontend.huggingface.generation.paged_sources import plan_paged
from torchkiln.frontend.huggingface.generation.paged_steps import sliding_window_of
from torchkiln.frontend.huggingface.generation.steps import (
    CrossDecoder,
    Decoder,
    Encoder,
    StaticDecoder,
    cache_keyword,
)
from torchkiln.frontend.huggingface.model_copy import for_inference
from torchkiln.frontend.huggingface.tokenizer import tokenizer_for, tokenizer_json
from torchkiln.frontend.sources.source import Source

_CHUNK = 512  # Tokens that are read at once. It bounds a call's memory.


@dataclass(frozen=True)
class Generator:
    generation: Generation
    tokenizer: str | None  # As JSON.
    oracle: Oracle


def _refusal(model: Any, reason: str) -> KilnError:
    return KilnError(
        f"cannot compile {type(model).__name__} to generate: {reason.rstrip('.')}. "
        "Without a task, its forward pass may still compile."
    )


def _first_call(model: Any, extractor: Any) -> Any:
    """Runs the model once, to learn the shapes of its cache."""
    ids = torch.zeros(1, 2, dtype=torch.int64)
    first = ids
    if extractor:
        first = torch.zeros(1, extractor.feature_size, extractor.nb_max_frames, dtype=model.dtype)
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    try:
        with quiet_torch(), torch.no_grad():
            return model(first, **inputs, use_cache=True, return_dict=True)
    except Exception as error:
        raise _refusal(model, f"it fails on token ids alone: {summarize(error)}") from error


def _layers_of(model: Any, cache: Any) -> list[Any]:
    is_pair = model.config.is_encoder_decoder and type(cache) is cache_utils.EncoderDecoderCache
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]
    if reason := next(filter(None, map(why_unfit, parts)), None):
        raise _refusal(model, reason)
    return [layer for part in parts for layer in part.layers if layer.keys is not None]


def plan_generation(
    given: Any, asked: int | None, batch: int | None = None, *, is_static: bool = False
) -> tuple[dict[str, Source], Generator]:
    """With `is_static`, a step takes its position as a tensor, if the model allows that."""
    if not given.can_generate() or given.get_output_embeddings() is None:
        raise _refusal(given, "it has no language-model head")
    given, tokenizer = for_inference(given), tokenizer_for(given)
    log_mel.complete_config(given, tokenizer)
    model = for_inference(given)
    model.set_experts_implementation("batched_mm")  # The others have sizes that depend on values.
    extractor = log_mel.extractor_for(model) if log_mel.takes_audio(model) else None
    if model.main_input_name != "input_ids" and not extractor:
        reason = f"its prompt is {model.main_input_name}, not text or audio of Whisper's kind"
        raise _refusal(model, reason)
    output = _first_call(model, extractor)
    cache = getattr(output, cache_keyword(model), None)
    token_bytes = sum(
        x.keys[:, :, :1].nbytes + x.values[:, :, :1].nbytes for x in _layers_of(model, cache)
    )
    vocabulary = output.logits.shape[-1]
    settings = checkpoint.settings_of(model.generation_config, vocabulary)
    batch = _batch_for(batch, settings)
    context = context_for(model, asked, fix_rotary_frequencies(model), token_bytes, batch)
    fields = checkpoint.tokenizer_fields(tokenizer) if tokenizer else {}
    generation = Generation(context, min(context, _CHUNK), vocabulary, settings, **fields)
    sources, encoder_input, source_length = dict[str, Source](), None, None
    if model.config.is_encoder_decoder:
        encoded = output.encoder_last_hidden_state
        speech = extractor and log_mel.speech_of(model, extractor, encoded.size(1))
        generation = replace(generation, decoder_start=_decoder_start(model), speech=speech)
        sources, encoder_input = _encoder_input(generation, extractor)
        source_length = encoded.size(1) if speech else context
    window = sliding_window_of(getattr(cache, "self_attention_cache", cache), context)
    if batch > 1 or window:
        generation = replace(generation, paging=Paging(batch, window, source_length))
        paged, generation = plan_paged(model, output, generation, encoder_input)
        sources |= paged
    elif encoder_input is not None:
        decoder = CrossDecoder(model, cache, context, encoded).eval()
        sources |= _encoding(decoder, generation, encoder_input)
    else:
        sources = _decoding(plain := Decoder(model, cache, context).eval(), generation)
        if is_static and takes_static_cache(model):
            sources[names.DECODE] = _static_step(plain, sources[names.DECODE])
    sources = {name: replace(source, is_made_up=True) for name, source in sources.items()}
    oracle = Oracle(given, extractor, tokenizer)
    return sources, Generator(generation, tokenizer and tokenizer_json(tokenizer), oracle)


def _batch_for(asked: int | None, settings: Settings) -> int:
    if asked is not None and asked < settings.num_beams:
        raise KilnError(
            f"the checkpoint searches with {settings.num_beams} beams, so the batch cannot be "
            f"{asked}. Leave it out, or give at least {settings.num_beams}."
        )
    if (batch := asked or settings.num_beams) > MOST_BATCH:
        raise KilnError(f"the batch may be at most {MOST_BATCH}, not {batch}.")
    return batch


def _decoder_start(model: Any) -> int:
    config = model.generation_config
    for token in (config.decoder_start_token_id, config.bos_token_id):
        if isinstance(token, int):
            return token
    raise _refusal(model, "its generation config has no decoder_start_token_id")


def _size(length: int) -> torch.Tensor:
    return torch.zeros(length, dtype=torch.bool)


def _decoding(decoder: Decoder, generation: Generation, *source: torch.Tensor) -> dict[str, Source]:
    """Returns the entry points that decode.

    Each example follows from the one before, so that the stored samples use the cache.
    """
    count = min(TYPICAL_PROMPT, generation.context - 2)
    lengths = [{0: up_to(generation.context)} for _ in range(1 + len(source))]
    prefill = (tokens(generation, count), _size(count + 1), *source)
    step = (tokens(generation, 1), _size(count + 2), *source)
    several = ({1: up_to(generation.chunk, 2)}, {0: up_to(generation.context, 2)}, *lengths[1:])
    return {
        names.PREFILL: Source(decoder, prefill, None, several, follows=True, state_is_cache=True),
        names.DECODE: Source(
            decoder, step, None, (None, *lengths), follows=True, state_is_cache=True
        ),
    }


def _static_step(decoder: Decoder, dynamic: Source) -> Source:
    token, seen = dynamic.args  # type: ignore[misc]
    args = token, torch.tensor(len(seen) - 1)
    return replace(dynamic, model=StaticDecoder(decoder).eval(), args=args, dynamic_shapes=None)


def _encoder_input(
    generation: Generation, extractor: Any
) -> tuple[dict[str, Source], torch.Tensor]:
    """Returns the entry point that prepares the encoder's input, if any, and an example of that."""
    if extractor is None:
        return {}, tokens(generation, min(TYPICAL_PROMPT, generation.context - 1))
    front_end = log_mel.LogMel(extractor)
    noise = torch.randn(extractor.n_samples, generator=torch.Generator().manual_seed(0)) / 10
    length = Dim.DYNAMIC(min=extractor.n_fft, max=MOST_AUDIO_SECONDS * extractor.sampling_rate)
    listen = Source(front_end, (noise,), None, ({0: length},), keeps_floats=True)
    return {names.LISTEN: listen}, front_end(noise)["input_features"]


def _encoding(
    decoder: CrossDecoder, generation: Generation, example: torch.Tensor
) -> dict[str, Source]:
    shapes = None if generation.speech else ({1: up_to(generation.context)},)
    lengths = [] if generation.speech else [_size(example.size(1))]
    encode = Source(Encoder(decoder).eval(), (example,), None, shapes)
    return {names.ENCODE: encode, **_decoding(decoder, generation, *lengths)}
