"""The passes of `--quantize` and `--precision`."""

from functools import partial

from torchkiln.common.cpus import Machine
from torchkiln.ir.rewrite import Pass, Step
from torchkiln.passes.fuse import epilogues, maps
from torchkiln.passes.quantize import affine, layers
from torchkiln.passes.quantize.activations import int8_layers
from torchkiln.passes.quantize.int4_weights import int4_layers
from torchkiln.passes.quantize.layers import QuantizationReport
from torchkiln.passes.quantize.ranges import Statistics
from torchkiln.passes.quantize.weights import int8_weights


def steps_for(
    scheme: str,
    report: QuantizationReport,
    machine: Machine | None,
    calibration: Statistics,
) -> tuple[Pass | Step, ...]:
    """Returns a scheme's passes. It takes the layers that suit it, and the rest int8 weights."""
    own = {
        "int4-weights": [int4_layers(report, calibration.fitted)],
        "int8": [int8_layers(report, machine, calibration.ranges)],
    }
    return (
        Step("number-layers", "Number the layers for calibration", partial(layers.before, report)),
        *own.get(scheme, []),
        int8_weights(report),
        epilogues.PASS,
        maps.REDUCTIONS,
        affine.PASS,
        Step("count-layers", "Count the layers left in floats", partial(layers.after, report)),
    )
