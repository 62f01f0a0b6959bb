"""`kiln` ops as TOSA. Shapes are static, and 64-bit integers become 32-bit ones."""

from torchkiln.ir.rewrite import Pass
from torchkiln.lowering.portable import expand
from torchkiln.lowering.tosa import layers, maps, movement

PASSES: tuple[Pass, ...] = (layers.PASS, expand.PASS, layers.PASS, maps.PASS, movement.PASS)
