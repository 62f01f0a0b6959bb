"""`--quantize`. Each scheme takes the layers that suit it, and the rest get 8-bit weights."""

from collections.abc import Sequence

from torchkiln.common.cpus import Machine
from torchkiln.ir.rewrite import Pass, Step
from torchkiln.passes.fuse import epilogues, maps
from torchkiln.passes.quantize import activations, affine, int4_weights, layers, weights
from torchkiln.passes.quantize.ranges import Range


def steps_for(
    scheme: str, machine: Machine | None = None, ranges: Sequence[Range] = ()
) -> tuple[Pass | Step, ...]:
    """`ranges` are those of the inputs of `layers.numbered`, from calibration."""
    first = {"int4-weights": [int4_weights.PASS], "int8": [activations.to_int8(machine, ranges)]}
    fusing = (epilogues.PASS, maps.REDUCTIONS, affine.PASS)
    return layers.BEFORE, *first.get(scheme, []), weights.PASS, *fusing, layers.AFTER
