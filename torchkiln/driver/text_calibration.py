"""Calibrating a language model's 4-bit weights, on the user's texts and on its own."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchkiln.common.errors import KilnError
from torchkiln.common.spilling import release
from torchkiln.dialect import BlockMatmul
from torchkiln.driver import gptq
from torchkiln.driver.calibration import Calibration
from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.passes.quantize.fitted_weights import FittedWeights
from torchkiln.passes.quantize.int4_weights import LEAST_OUTPUTS
from torchkiln.passes.quantize.ranges import Statistics
from torchkiln.pipeline.progress import Progress
from torchkiln.runtime.generation.prompts import tokens_of
from torchkiln.runtime.generation.request import request_for
from torchkiln.runtime.generation.text import Text

if TYPE_CHECKING:
    from torchkiln.frontend.huggingface.generation.entry_points import Generator

_PASSAGE = 128  # Tokens.
_FEWEST_PASSAGES, _MOST_PASSAGES, _HELD_OUT = 32, 128, 2
_MOST_TEXT_TOKENS = 1 << 20
_UNWRITTEN = -1


def calibrate_on_text(
    generator: "Generator", texts: Iterable[Any], progress: Progress, time_limit: float
) -> Calibration:
    model = generator.oracle.model
    with quiet_torch(), torch.no_grad():
        with progress.stage("write", time_limit):
            passages = _passages(generator, texts)
            if (is_short := (passages == _UNWRITTEN).any(1)).any():
                passages[is_short] = _completed(model, passages[is_short])
        with progress.stage("calibrate", time_limit):
            fitted = _fit_layers(model, passages[_HELD_OUT:], progress)
    return Calibration(Statistics(fitted=fitted), held_out=passages[:_HELD_OUT].tolist())


def _passages(generator: "Generator", texts: Iterable[Any]) -> torch.Tensor:
    """Cuts the texts into passages, and leaves room for more if there are too few to fit well."""
    generation, stored = generator.generation, generator.tokenizer
    text = Text(stored.encode if stored else None, generation)
    # Some models need their start token. Others get an end token, which would not start a text.
    start = [x for x in text.encode("") if x in text.encode("a")[:1]] if stored else []
    length, tokens = min(_PASSAGE, generation.context) - len(start), list[int]()
    unbounded = replace(generation, context=_MOST_TEXT_TOKENS)
    for number, given in enumerate(texts, 1):
        try:
            tokens += tokens_of(given, request_for(generation), unbounded, text)
        except KilnError as error:
            raise KilnError(f"calibration text {number}: {error}") from None
        if len(tokens) >= _MOST_PASSAGES * length:
            break
    count = min(max(len(tokens) // length, _FEWEST_PASSAGES + _HELD_OUT), _MOST_PASSAGES)
    body = torch.tensor((tokens + [_UNWRITTEN] * count * length)[: count * length]).view(count, -1)
    drawn = torch.randint(generation.vocabulary, (count,), generator=_seeded())
    body[:, 0] = body[:, 0].where(body[:, 0] != _UNWRITTEN, drawn)
    if len(tokens) < 2 * _HELD_OUT * length:  # Too little to spare any.
        body = body.roll(_HELD_OUT, 0)
    return torch.cat([torch.tensor(start, dtype=torch.int64).repeat(count, 1), body], 1)


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _completed(model: Any, passages: torch.Tensor) -> torch.Tensor:
    """Has the model draw each unwritten token from its own distribution."""
    from torchkiln.frontend.huggingface.generation.steps import cache_keyword

    keyword, cache, random = cache_keyword(model), None, _seeded()
    for given, wanted in zip(passages.T, passages.T[1:]):
        output = model(given[:, None], **{keyword: cache}, use_cache=True, return_dict=True)
        cache, shares = getattr(output, keyword), output.logits[:, -1].float().softmax(1).cumsum(1)
        drawn = torch.searchsorted(shares, torch.rand(len(given), 1, generator=random))[:, 0]
        wanted.copy_(wanted.where(wanted != _UNWRITTEN, drawn.clamp(max=shares.size(1) - 1)))
    return passages


def _rows_of(layer: Any) -> torch.Tensor:
    return (layer.weight if isinstance(layer, nn.Linear) else layer.weight.T).float()


@contextlib.contextmanager
def _watching(layers: Iterable[nn.Module], see: Callable[[Any, Any], None]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(see))
        yield


def _sharing_inputs(model: Any, ids: torch.Tensor) -> Mapping[nn.Module, list[nn.Module]]:
    """Groups the linear layers by their input. Each group is under the one that runs first."""
    from transformers.pytorch_utils import Conv1D

    inputs: dict[nn.Module, torch.Tensor] = {}

    def see(layer: nn.Module, arguments: Any) -> None:
        if arguments and arguments[0].size(-1) % BlockMatmul.BLOCK == 0:
            inputs.setdefault(layer, arguments[0])

    with _watching((x for x in model.modules() if isinstance(x, nn.Linear | Conv1D)), see):
        model(ids, use_cache=False)
    groups: dict[int, list[nn.Module]] = {}
    for layer, x in inputs.items():
        groups.setdefault(id(x), []).append(layer)
    return {group[0]: group for group in groups.values()}


class _AllFitted(Exception):
    """Stops the model before its head, whose logits would be large."""


def _fit_layers(model: Any, passages: torch.Tensor, progress: Progress) -> list[FittedWeights]:
    """Fits each group as the model reaches it, so only one layer's inputs are held."""
    waiting, fitted = dict(_sharing_inputs(model, passages[:1, :2])), list[FittedWeights]()
    waiting.pop(model.get_output_embeddings(), None)
    count = len(waiting)

    def see(layer: nn.Module, arguments: Any) -> None:
        if group := waiting.pop(layer, None):
            rows, x = torch.cat(list(map(_rows_of, group))), arguments[0].flatten(0, -2).float()
            if len(rows) >= LEAST_OUTPUTS and (found := gptq.fit(rows, x)):
                fitted.append(found)
            release()
            progress.detail(f"{count - len(waiting)} of {count} layers")
        if not waiting:
            raise _AllFitted

    with _watching(list(waiting), see), contextlib.suppress(_AllFitted):
        model(passages, use_cache=False)
    return fitted
