"""The examples and sizes of the entry points that `paged_steps.py` has."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from torchkiln.common import generation as names
from torchkiln.common.generation import PLACES, SOURCE_PLACES, WINDOW_PLACES, Generation
from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.frontend.huggingface.generation.examples import TYPICAL_PROMPT, tokens, up_to
from torchkiln.frontend.huggingface.generation.paged_steps import PagedDecoder, PagedEncoder
from torchkiln.frontend.sources.source import Source

_TRIAL_TOLERANCE = 1e-4  # Of the largest logit, or ten roundings if those are more.


def plan_paged(
    model: Any, output: Any, generation: Generation, encoder_input: torch.Tensor | None
) -> tuple[dict[str, Source], Generation]:
    """Returns the entry points, and the generation with what a trial found out about the model."""
    paging = generation.paging
    assert paging
    rows = paging.rows(generation.context, generation.chunk)
    # Eager PyTorch's pools need hold only what one call writes.
    written = {SOURCE_PLACES: paging.source or 0}
    few = {
        x: min(n, 2 + written.get(x, max(generation.chunk, paging.batch))) for x, n in rows.items()
    }
    decoder, sources = PagedDecoder(model, output, few).eval(), {}
    source_length = 0
    if encoder_input is not None:
        source_length = (paging.source or 0) if generation.speech else encoder_input.size(1)
        shapes = None if generation.speech else ({1: up_to(generation.context)},) * 2
        example = encoder_input, _rows(1, source_length)
        encoder = PagedEncoder(decoder).eval()
        sources[names.ENCODE] = Source(encoder, example, None, shapes, repair=_distinct_source_rows)
    count = min(TYPICAL_PROMPT, generation.context - 2)
    sources[names.PREFILL] = _step(decoder, generation, 1, count, count + 1, source_length)
    sources[names.DECODE] = _step(decoder, generation, paging.batch, 1, count + 2, source_length)
    state_rows = [(buffer, rows[name]) for name, buffer in decoder.buffers_by_table()]
    if paging.batch > 1 and not _takes_padding(decoder, generation, source_length):
        generation = replace(generation, paging=replace(paging, needs_equal_lengths=True))
    return {name: replace(x, state_rows=state_rows) for name, x in sources.items()}, generation


def _rows(texts: int, length: int) -> torch.Tensor:
    return torch.arange(1, length + 1).repeat(texts, 1)


def _tables(
    generation: Generation, places: torch.Tensor, count: int, source: int
) -> dict[str, torch.Tensor]:
    window = generation.paging and generation.paging.window
    tables = {PLACES: places}
    tables |= {WINDOW_PLACES: places[:, -(window - 1 + count) :].clone()} if window else {}
    return tables | ({SOURCE_PLACES: _rows(len(places), source)} if source else {})


def _step(
    decoder: PagedDecoder, generation: Generation, texts: int, count: int, length: int, source: int
) -> Source:
    """The decoding example reads what the prefill's wrote, so the stored samples use the cache."""
    places = _rows(texts, length).clamp(max=decoder.pools[0].keys.size(0) - 1)
    inputs = {
        "input_ids": tokens(generation, count, texts),
        **_tables(generation, places, count, source),
    }
    repair = partial(_distinct_rows, 1 + (WINDOW_PLACES in inputs))
    inputs = dict(zip(inputs, map(torch.from_numpy, repair([x.numpy() for x in inputs.values()]))))
    least, batch = min(count, 2), {0: up_to(texts)} if texts > 1 else {}
    shapes = {name: batch | {1: up_to(generation.context, least)} for name in inputs}
    shapes["input_ids"] = batch | ({1: up_to(generation.chunk, 2)} if count > 1 else {})
    if source:
        shapes[SOURCE_PLACES] = batch | (
            {} if generation.speech else {1: up_to(generation.context)}
        )
    return Source(decoder, (), inputs, shapes, follows=True, state_is_cache=True, repair=repair)


def _distinct_rows(tables: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Gives each new token a row of its own, since eager writes to a shared one in any order."""
    ids, *others = (x.copy() for x in inputs)
    for table in others[:tables]:
        if len(table) == len(ids) and 0 < ids.shape[1] <= table.shape[1]:
            table[:, -ids.shape[1] :] = np.arange(1, 1 + ids.size).reshape(ids.shape)
    return [ids, *others]


def _distinct_source_rows(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    source, places = inputs
    return [source, np.arange(1, 1 + places.size).reshape(places.shape)]


def _takes_padding(decoder: PagedDecoder, generation: Generation, source: int) -> bool:
    """Returns whether a text's logits stay the same beside a longer one."""

    def logits(places: list[list[int]]) -> torch.Tensor:
        ids = first.repeat(len(places), 1)
        return decoder(ids, **_tables(generation, torch.tensor(places), 1, source))["logits"][0]

    first, second = tokens(generation, 2)[0]
    try:
        with quiet_torch(), torch.no_grad():
            decoder(second.view(1, 1), **_tables(generation, _rows(1, 1), 1, source))
            alone, beside = logits([[1, 2]]), logits([[0, 0, 1, 2], [1, 1, 1, 3]])
        limit = max(_TRIAL_TOLERANCE, 10 * torch.finfo(decoder.model.dtype).eps)
        return bool((alone - beside).abs().max() <= limit * alone.abs().max())
    finally:
        for _, buffer in decoder.buffers_by_table():
            buffer.zero_()
