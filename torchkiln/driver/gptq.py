"""Rounding weights to 4 bits so that a layer's results change least, on typical inputs.

Each input channel is scaled by how much it matters (AWQ). Then channels are rounded one by one, and
those still to come make up for the error so far (GPTQ).
"""

import numpy as np
import torch

from torchkiln.common.spilling import beside_spilled
from torchkiln.common.torch_tensors import to_array
from torchkiln.dialect import BlockMatmul
from torchkiln.passes.quantize.fitted_weights import FittedWeights, row_keys
from torchkiln.passes.quantize.int4_expansion import as_int4

_BLOCK = BlockMatmul.BLOCK
_DAMPING = 0.05  # Of each channel's own energy. With less, it would overfit so few tokens.
_LEAST_DAMPING = 5e-4  # Of the mean energy.
_SCALING_POWER, _MOST_SCALING = 0.25, 64
_ENDS = torch.linspace(-7, -9.5, 6)  # What a block's largest weight is tried as.
_PANEL = 64  # Channels whose error from earlier panels is one matmul.


def fit(rows: torch.Tensor, inputs: torch.Tensor) -> FittedWeights | None:
    """Takes f32 `[outputs, depth]` and `[tokens, depth]`. Returns None if they are not finite."""
    hessian, weights = inputs.T @ inputs, rows.T.contiguous()
    energy = hessian.diagonal()
    energy += _DAMPING * energy + _LEAST_DAMPING * energy.mean()
    if not (hessian.isfinite().all() and weights.isfinite().all() and energy.min() > 0):
        return None
    scaling = _channel_scales(hessian, weights)
    weights *= scaling[:, None]
    hessian /= scaling[:, None] * scaling
    # The channels that matter most go first, when most others are left to make up for them.
    order = hessian.diagonal().argsort(descending=True, stable=True)
    backwards = order.flip(0)
    upper = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    pivots = upper.diagonal().clone()
    scales = _block_scales(weights, pivots.square()[order.argsort()])
    integers = _rounded(weights[order], (upper / pivots).T.contiguous(), scales, order // _BLOCK)
    packed = as_int4(np.ascontiguousarray(to_array(integers[order.argsort()].add_(8).byte()).T))
    return FittedWeights(
        {key: row for row, key in enumerate(row_keys(to_array(rows)))},
        beside_spilled(packed),
        beside_spilled(to_array(scales.T.contiguous().bfloat16())),
        to_array(1 / scaling),
    )


def _channel_scales(hessian: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A channel gets finer steps if others cannot stand in for it, or its weights are small."""
    unexplained = 1 / torch.cholesky_inverse(torch.linalg.cholesky(hessian)).diagonal()
    power = weights.square().mean(1).clamp(min=torch.finfo(torch.float32).tiny)
    logs = (unexplained.log() - power.log()) * _SCALING_POWER
    return (logs - logs.median()).exp().clamp(1 / _MOST_SCALING, _MOST_SCALING)


def _block_scales(weights: torch.Tensor, costs: torch.Tensor) -> torch.Tensor:
    """Returns each block's scale of least error, where `costs` weighs the channels."""
    found = []
    for block, cost in zip(weights.split(_BLOCK), (costs / costs.max())[:, None].split(_BLOCK)):
        high, low = block.amax(0), block.amin(0)
        extreme = torch.where(high > -low, high, low)
        best, most = torch.zeros(2, len(extreme))
        for end in _ENDS:
            integers = (block * (end / extreme)).round_().clamp_(-8, 7)
            weighted = integers * cost
            overlap = (weighted * block).sum(0)
            fitted = overlap / (weighted * integers).sum(0)
            is_better = fitted * overlap > most  # A block of zeros gives NaN, and keeps 0.
            best, most = best.where(~is_better, fitted), most.where(~is_better, fitted * overlap)
        found.append(best)
    return torch.stack(found).bfloat16().float()


def _rounded(
    weights: torch.Tensor, feedback: torch.Tensor, scales: torch.Tensor, blocks: torch.Tensor
) -> torch.Tensor:
    """Row `j` of `feedback` says how much of each earlier channel's error channel `j` takes on."""
    inverses = (1 / scales).nan_to_num(0, 0, 0)
    integers, errors = torch.empty_like(weights, dtype=torch.int8), torch.empty_like(weights)
    for first in range(0, len(weights), _PANEL):
        panel = slice(first, first + _PANEL)
        targets = torch.addmm(weights[panel], feedback[panel, :first], errors[:first])
        for j, (target, block) in enumerate(zip(targets, blocks[panel].tolist()), first):
            target.addmv_(errors[first:j].T, feedback[j, first:j])
            integers[j] = steps = target.mul_(inverses[block]).round_().clamp_(-8, 7)
            torch.addcmul(weights[j], steps, scales[block], value=-1, out=errors[j])
    return integers
