"""LSTMs, GRUs and RNNs as linear layers and `kiln::recur`, which export does not unroll."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _stepped(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor | None,
    kind: str,
    backwards: bool,
) -> tuple[Tensor, Tensor]:
    """What `kiln.recurrent` computes, with weights as PyTorch holds them."""
    outputs = []
    for given in inputs.flip(0) if backwards else inputs:
        own = F.linear(hidden, weight, bias)
        if kind == "lstm":
            admits, retains, new, shows = (given + own).chunk(4, 1)
            cell = retains.sigmoid() * cell + admits.sigmoid() * new.tanh()
            hidden = shows.sigmoid() * cell.tanh()
            hidden = hidden if projection is None else F.linear(hidden, projection)
        elif kind == "gru":
            resets, retains, _ = (given + own).sigmoid().chunk(3, 1)
            new = (given.chunk(3, 1)[2] + resets * own.chunk(3, 1)[2]).tanh()
            hidden = (hidden - new) * retains + new
        else:
            hidden = getattr(torch, kind)(given + own)
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if backwards else outputs), cell.clone()


_recur = torch.library.custom_op("kiln::recur", _stepped, mutates_args=())


@_recur.register_fake
def _(inputs: Tensor, hidden: Tensor, cell: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(inputs.size(0), *hidden.shape), cell.new_empty(cell.shape)


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:-2])
    ctx.settings = inputs[-2:]


def _gradients(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
    """For a model that takes its own gradients. This unrolls the steps."""
    with torch.enable_grad():
        tensors: Any = [x if x is None else x.detach().requires_grad_() for x in ctx.saved_tensors]
        given = [x for x in tensors if x is not None]
        found = torch.autograd.grad(_stepped(*tensors, *ctx.settings), given, seeds)
    return (*found, *[None] * (len(tensors) + 2 - len(found)))


_recur.register_autograd(_gradients, setup_context=_remember)


def _network(kind: str, original: Any, x: Tensor, state: Any, *rest: Any) -> Any:
    if len(rest) != 7 or not isinstance(rest[1], bool):  # A packed sequence.
        return original(x, state, *rest)
    parameters, has_biases, layers, dropout, trains, is_bidirectional, batch_first = rest
    hidden, cell = state if kind == "lstm" else (state, state)
    x, directions = x.transpose(0, 1) if batch_first else x, 1 + is_bidirectional
    each, last = len(parameters) // (layers * directions), []
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, True) if layer and trains and dropout else x, []
        for backwards in (False, True)[:directions]:
            at = layer * directions + backwards
            into, weight, *others = parameters[at * each : (at + 1) * each]
            biases = others[:2] if has_biases else (None, weight.new_zeros(weight.size(0)))
            projection = others[-1] if each % 2 else None
            given = F.linear(x, into, biases[0]), hidden[at], cell[at]
            output, new_cell = _recur(*given, weight, biases[1], projection, kind, backwards)
            outputs.append(output)
            last.append((output[0 if backwards else -1], new_cell))
        x = torch.cat(outputs, 2)
    states = [torch.stack(parts) for parts in zip(*last)]
    return x.transpose(0, 1) if batch_first else x, *states[: 1 + (kind == "lstm")]


_NAMES = {"lstm": "lstm", "gru": "gru", "tanh": "rnn_tanh", "relu": "rnn_relu"}
NETWORKS: dict[Any, Callable[..., Any]] = {
    op: partial(_network, kind, op)
    for kind, name in _NAMES.items()
    for op in (getattr(torch, name), getattr(torch.ops.aten, name).input)
}
