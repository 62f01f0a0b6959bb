"""Compiling for several CPU levels: each is a build of its own, over one copy of the weights."""

from dataclasses import replace

from torchkiln.common.cpus import CACHE_LINE, Machine, find_level, level_names
from torchkiln.common.errors import KilnError
from torchkiln.common.options import Options
from torchkiln.runtime.engine import Engine, Parameters
from torchkiln.runtime.memory.buffers import address_of


def options_by_level(options: Options) -> list[Options]:
    """Returns the options of each build, from the least capable level."""
    if options.target != "cpu":
        return [options]
    if len(names := level_names(options.cpu)) == 1:
        return [replace(options, cpu=names[0])]
    if options.tune:
        raise KilnError(
            "--tune times one CPU level. Tune each on its own machine with --schedules FILE, and "
            "then compile for all of them with that file."
        )
    common = _rounding_machine([find_level(name).machine for name in names])
    return [replace(options, cpu=x, rounds_for=common, packs_at_start=True) for x in names]


def _rounding_machine(machines: list[Machine]) -> Machine:
    """Returns a machine to round for, so that all levels have the same weights and results."""
    # Weights that suit `pmaddubsw` suit every other instruction too.
    base = next((x for x in machines if x.dot_product == "pmaddubsw"), machines[0])
    return replace(base, bf16_product=machines[-1].bf16_product)


def weights_to_lend(engine: Engine) -> Parameters:
    """Returns the weights of the least capable level, for the others to read in place."""
    if engine.parameters:
        return engine.parameters
    weights = engine.level.embedded_weights.items()
    aligned = {name: x for name, x in weights if address_of(x) % CACHE_LINE == 0}
    return Parameters(engine.archive.image, aligned)
