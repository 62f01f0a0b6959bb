"""LSTMs, GRUs and RNNs as linear layers and `kiln::recur`, which export does not unroll."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("kiln::recur", mutates_args=())
def _recur(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor | None,
    kind: str,
    backwards: bool,
) -> tuple[Tensor, Tensor]:
    """Computes what `kiln.recurrent` does, with weights as PyTorch holds them."""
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


@_recur.register_fake
def _(inputs: Tensor, hidden: Tensor, cell: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(inputs.size(0), *hidden.shape), cell.new_empty(cell.shape)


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
