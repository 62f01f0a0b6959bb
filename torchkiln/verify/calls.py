"""The calls on which a new module is compared with eager PyTorch."""

import time
from collections import Counter

from torchkiln.common.errors import KilnError, MismatchError, UnavailableError, summarize
from torchkiln.common.options import Options
from torchkiln.common.shapes import bind_symbols, shapes_of
from torchkiln.runtime.module import Module, engine_of
from torchkiln.verify.comparison import Comparison, Disagreement
from torchkiln.verify.graph_interpreter import Body
from torchkiln.verify.random_inputs import redrawn, resized, varied
from torchkiln.verify.reference import Arrays
from torchkiln.verify.traced import Traced
from torchkiln.verify.trial_sizes import Sizes, essential_sizes, further_sizes

_STATEFUL_CALLS = 3
_DRAWS = 3  # Tries at other values that the model accepts.
_SEARCHES = 48  # Tries at values that take another side of a branch.
_DRAWS_FOR_A_BODY = 6  # Some are zeros or huge, which hides most faults.
_SHARE_OF_A_COMPILE = 1 / 5  # After this, no further size is tried.


def _on_example(comparison: Comparison, example: Arrays) -> Arrays:
    """Returns eager's results."""
    try:
        repeats = _STATEFUL_CALLS if comparison.signature.changed_state else 1
        expected = comparison.eager(example, repeats)
    except Exception as error:
        raise KilnError(
            f"the model fails in eager PyTorch on the example inputs: {summarize(error)}"
        ) from error
    try:
        comparison.compare(example, expected)
    except (MismatchError, UnavailableError):
        raise
    except KilnError as refusal:
        if not comparison.reference.bounds:
            raise
        raise MismatchError(f"the calibration data is unlike the example: {refusal}") from None
    return expected[0]


def _on_other_values(comparison: Comparison, example: Arrays, usual: Arrays) -> Arrays:
    """Returns the inputs to resize: the new ones, if the model takes them."""
    doubt = None
    for seed in range(_DRAWS if any(array.size for array in example) else 0):
        drawn = comparison.reference.within_bounds(redrawn(example, seed))
        try:
            if _agrees_if_valid(comparison, drawn, usual):
                return drawn
        except Disagreement as found:
            # One draw may land on a tie or a step, where rounding decides. Two do not.
            if doubt:
                raise
            doubt = found
    if doubt:
        raise doubt
    return example


def _agrees_if_valid(comparison: Comparison, inputs: Arrays, usual: Arrays) -> bool:
    """Compares on drawn inputs. Returns False if either side refuses them, as our checks may."""
    try:
        if expected := comparison.eager_if_valid(inputs, usual):
            comparison.compare(inputs, expected)
        return bool(expected)
    except MismatchError:
        raise
    except KilnError:
        return False


def _on_other_paths(comparison: Comparison, example: Arrays) -> None:
    """Looks for values that run each side of a branch and each loop's body, a few times."""
    owed = Counter(dict.fromkeys(comparison.unentered, _DRAWS_FOR_A_BODY))
    doubts: dict[Body, Disagreement] = {}
    for seed in range(_SEARCHES):
        if not +owed:
            break
        drawn = comparison.reference.within_bounds(varied(example, seed))
        if entered := comparison.enters(drawn) & {*+owed}:
            try:
                if _agrees_if_valid(comparison, drawn, []):
                    owed.subtract(entered - doubts.keys())
            except Disagreement as found:
                if entered & doubts.keys():
                    raise
                doubts |= dict.fromkeys(entered, found)
    for body in doubts.keys() & comparison.unentered.keys():
        raise doubts[body]


def _on_other_sizes(comparison: Comparison, inputs: Arrays, example: Arrays, end: float) -> None:
    signature = comparison.signature
    first = bind_symbols(signature, [array.shape for array in example])
    tried = [first]
    for is_essential in (True, False):
        for sizes in (essential_sizes if is_essential else further_sizes)(signature, first):
            if not (is_essential or comparison.unentered) and time.monotonic() > end:
                return
            if sizes not in tried:
                tried.append(sizes)
                _at(comparison, sizes, inputs, example)


def _at(comparison: Comparison, sizes: Sizes, *choices: Arrays) -> None:
    shapes, doubt = shapes_of(comparison.signature.inputs, sizes), None
    for values in choices:
        inputs = comparison.reference.source.repair(list(map(resized, values, shapes)))
        try:
            # Repeated values, or this size, may be no valid input for the model.
            if expected := comparison.eager_if_valid(inputs):
                comparison.compare(inputs, expected)
                return
        except Disagreement as found:
            if doubt:
                raise
            doubt = found
        except KilnError:
            # A device may refuse empty tensors, and eager may skip an op that cannot run.
            may_refuse = 0 in sizes.values() or comparison.reference.bounds
            if not may_refuse and comparison.reference.graph_accepts(inputs):
                raise
            return
    if doubt:
        raise doubt


def verify(module: Module, traced: Traced, options: Options) -> bool:
    """Raises if the module disagrees with eager, and records the outcome in the module.

    Returns False if this machine cannot run the module.
    """
    metadata, now = engine_of(module).archive.metadata, time.monotonic()
    deadline = now + (now - traced.started) * _SHARE_OF_A_COMPILE

    def leave_unverified(reason: str) -> None:
        metadata.verification = {"status": "unverified", "reason": reason, **options.roundings}

    if not options.verify or any(x.example is None for x in traced.references.values()):
        lacking = "the exported program holds no example inputs"
        leave_unverified(lacking if options.verify else "verification was turned off")
        return True
    comparisons = [Comparison(module, *named, options) for named in traced.references.items()]
    try:
        for comparison in comparisons:
            usual = _on_example(comparison, example := comparison.example)
            drawn = _on_other_values(comparison, example, usual)
            _on_other_paths(comparison, example)
            _on_other_sizes(comparison, drawn, example, deadline)
    except UnavailableError as error:
        leave_unverified(str(error))
        return False
    module.reset()
    metadata.verification = {"status": "verified", **options.roundings}
    if unentered := [text for x in comparisons for text in x.unentered.values()]:
        leave_unverified(
            f"no input that was tried runs {unentered[0]}; all that ran agrees with eager. "
            "Give an example that runs it."
        )
    metadata.verification["error"] = max(x.worst for x in comparisons)
    metadata.verification["calls"] = sum(x.calls for x in comparisons)
    if device := engine_of(module).device_name():
        metadata.verification["device"] = device
    return True
