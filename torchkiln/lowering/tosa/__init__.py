"""`kiln` ops as TOSA. Shapes are static, and 64-bit integers become 32-bit ones."""

from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.tosa import layers, maps, movement
from torchkiln.passes.legalize import expand

PASSES: tuple[Pass, ...] = (layers.PASS, expand.PASS, layers.PASS, maps.PASS, movement.PASS)
