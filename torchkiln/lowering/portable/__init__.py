"""`kiln` ops as linalg: for every target, and the oracle for the CPU kernels."""

from torchkiln.ir.rewrite import Pass
from torchkiln.lowering import maths
from torchkiln.lowering.portable import contractions, expand, maps, movement


def passes(functions: maths.Functions, *kernels: Pass) -> tuple[Pass, ...]:
    """`kernels` may take any of the maps first."""
    return (
        expand.PASS,
        expand.EPILOGUES,
        contractions.PASS,
        movement.SCATTERS,
        *kernels,
        expand.elementary_functions(functions),
        maps.PASS,
        movement.PASS,
    )
