"""Refusing a call whose inputs lie outside the calibrated range, where 8 bits would clip them."""

import math
from functools import partial

from torch_mlir import ir

from torchkiln.common.dtypes import F32
from torchkiln.dialect import Check, build
from torchkiln.dialect.scalar import read, select
from torchkiln.ir.program import Program, body_of, ops_in
from torchkiln.ir.rewrite import Step
from torchkiln.ir.tensor import Tensor
from torchkiln.passes.quantize.ranges import Statistics

# New data reaches a little past any sample. So much of an input's energy may be clipped.
_MOST_CLIPPED = 0.02


def _check(x: Tensor, name: str, low: float, high: float, *, skips_not_finite: bool) -> None:
    x = build.reshape(x, [x.type.count])
    value, reach = read(x).to(F32), max(high - low, 1e-30)
    size = value * (1 / reach)
    excess = abs(size - (low + high) / 2 / reach) - (high - low) / 2 / reach
    clipped = select(excess > 0, excess, 0)
    # One value that is far out fails by itself, and so does a NaN.
    term = select(excess <= 1, clipped * clipped - size * size * _MOST_CLIPPED, math.inf)
    term = select(abs(value) < math.inf, term, 0) if skips_not_finite else term
    (failed,) = build.compute_all(x.shape, [], [term.reduce("sum") > 0], [0], "check")
    message = (
        f"input '{name}' holds a NaN, or values well outside {low:.3g} to {high:.3g}, the range "
        "that the module was calibrated for. Prepare it as the calibration data was, or "
        "calibrate on data like it"
    )
    Check(failed=failed, message=message, types=()).emit_all()


def _run(statistics: Statistics, program: Program) -> None:
    block = body_of(program.functions[0])
    names = [x.name for signature in program.interface.signatures[:1] for x in signature.inputs]
    with ir.InsertionPoint(ops_in(block)[0]):
        for position, bounds in statistics.bounds.items():
            if 0 not in (x := Tensor(block.arguments[position])).shape:
                skips = position in statistics.not_finite
                _check(
                    x, names[position] if names else str(position), *bounds, skips_not_finite=skips
                )


def step_for(statistics: Statistics) -> Step:
    summary = "Fail a call whose inputs are outside the calibrated range"
    return Step("check-input-ranges", summary, partial(_run, statistics))
