"""`kiln` ops as linalg: for every target, and the oracle for the CPU kernels."""

from torchkiln.lowering.portable import contractions, expand, maps, movement

PASSES = (expand.PASS, expand.EPILOGUES, contractions.PASS, movement.SCATTERS, maps.PASS, movement.PASS)
