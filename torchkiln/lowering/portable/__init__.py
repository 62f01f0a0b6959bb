"""`kiln` ops as linalg: for every target, and the oracle for the CPU kernels."""

from torchkiln.ir.rewrite import Pass
from torchkiln.lowering import maths
from torchkiln.lowering.portable import contractions, expand, maps, movement


def passes(*, gpu: bool) -> tuple[Pass, ...]:
    return (
        expand.PASS,
        expand.EPILOGUES,
        contractions.PASS,
        movement.SCATTERS,
        expand.elementary_functions(maths.FOR_GPU if gpu else maths.FOR_CPU),
        maps.PASS,
        movement.PASS,
    )
