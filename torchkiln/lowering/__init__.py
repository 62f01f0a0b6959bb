"""From `kiln` ops to IR that IREE compiles."""

from torchkiln.common.cpus import Level
from torchkiln.common.options import Options
from torchkiln.ir.rewrite import Pass
from torchkiln.lowering import cpu, portable


def lowerings(level: Level | None, options: Options) -> tuple[Pass, ...]:
    """Our CPU kernels where they apply, and the portable lowering for the rest."""
    if level is None or options.portable:
        return portable.passes(gpu=level is None)
    tiled, *mapped = cpu.passes(options.machine or level.machine, exact=options.exact)
    # An op that has no kernel of its own may still expand into ops that have.
    return (tiled, portable.expand.PASS, tiled, portable.expand.EPILOGUES, *mapped, *portable.passes(gpu=False))
