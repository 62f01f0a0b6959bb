"""`kiln` ops as linalg: for every target, and the oracle for the CPU kernels."""

from collections.abc import Sequence

from torchkiln.ir.rewrite import Pass
from torchkiln.lowering import maths
from torchkiln.lowering.portable import contractions, maps, movement, workarounds
from torchkiln.passes.legalize import expand


def passes(functions: maths.Functions, kernels: Sequence[Pass] = ()) -> tuple[Pass, ...]:
    """Returns the portable passes. `kernels` get to see the maps first."""
    return (
        expand.PASS,
        expand.EPILOGUES,
        contractions.PASS,
        *kernels,
        movement.SCATTERS,
        workarounds.TABLES,
        workarounds.elementary_functions(functions),
        maps.PASS,
        movement.PASS,
    )
