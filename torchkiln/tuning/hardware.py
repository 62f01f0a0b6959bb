"""The hardware that a compile is for: this machine's card, unless an option names another."""

from dataclasses import replace

from torchkiln.common.cpus import runs_here
from torchkiln.common.errors import KilnError, UnavailableError
from torchkiln.common.options import Options
from torchkiln.runtime.devices.cuda import driver
from torchkiln.runtime.engine import open_for
from torchkiln.targets import find_target
from torchkiln.targets.target import CUDA_ARCHS

_LEAST_HOPPER_DRIVER = 12080  # That loads the PTX of `sm_90a`.


def local_card(number: int = 0) -> driver.Card | None:
    try:
        return driver.card(number)
    except RuntimeError:
        return None


def with_multiprocessors(options: Options, count: int) -> Options:
    gpu = options.gpu or find_target(options.target, options.cpu, options.arch).gpu
    return replace(options, gpu=replace(gpu, multiprocessors=count))


def for_local_card(options: Options, number: int = 0) -> Options:
    """Returns the options for this machine's NVIDIA card, unless they name another."""
    is_open = options.target == "cuda" and not (options.arch or options.gpu)
    card = local_card(number) if is_open else None
    if card is None or card.arch not in CUDA_ARCHS:
        return options
    is_hopper = card.arch == "sm_90" and card.driver_version >= _LEAST_HOPPER_DRIVER
    named = replace(options, arch="sm_90a" if is_hopper else card.arch)
    return with_multiprocessors(named, card.multiprocessors)


def require_device(options: Options) -> None:
    """Refuses to tune for hardware that is not here, before the model is traced."""
    target = find_target(options.target, options.cpu, options.arch)
    remedy = "Tune on one that can, and bring its --schedules file here."
    if target.level and not runs_here(target.level):
        raise KilnError(
            f"this machine cannot run {target.level.name}, so it cannot time it. {remedy}"
        )
    try:
        if not target.level:
            open_for(target.name, target.hardware["arch"])
    except UnavailableError as error:
        cause = str(error).partition(". ")[0]
        raise KilnError(f"this machine cannot time {target.name}: {cause}. {remedy}") from None
