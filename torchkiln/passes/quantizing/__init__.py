"""`--quantize`. Each scheme takes the layers that suit it, and the rest get 8-bit weights."""

from collections.abc import Sequence

from torchkiln.common.cpus import Machine
from torchkiln.ir.rewrite import Pass, Step
from torchkiln.passes import fuse_epilogues, fuse_maps
from torchkiln.passes.quantizing import activations, affine, blocks, layers, weights
from torchkiln.passes.quantizing.ranges import Range


def steps_for(
    scheme: str, machine: Machine | None = None, ranges: Sequence[Range] = ()
) -> tuple[Pass | Step, ...]:
    """`ranges` are those of the inputs of `layers.numbered`, from calibration."""
    first = {"int4-weights": [blocks.PASS], "int8": [activations.to_int8(machine, ranges)]}
    fusing = (fuse_epilogues.PASS, fuse_maps.REDUCTIONS, affine.PASS)
    return layers.BEFORE, *first.get(scheme, []), weights.PASS, *fusing, layers.AFTER
