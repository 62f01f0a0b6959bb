"""Comparing calls of one entry point with eager PyTorch's."""

import math
from collections.abc import Sequence

import numpy as np

from torchkiln.common.dtypes import dtype_of
from torchkiln.common.errors import KilnError, MismatchError
from torchkiln.common.options import Options
from torchkiln.runtime.call.arguments import as_array
from torchkiln.runtime.module import Module, engine_of, entry_of
from torchkiln.verify import samples
from torchkiln.verify.graph_interpreter import Body
from torchkiln.verify.reference import Arrays, Reference
from torchkiln.verify.tolerance import compare

_MOST_KEPT_BYTES = 8 << 20  # Of the inputs that a library is later verified on.
_F16_REMEDY = " A value may be past f16's largest, 65504. Use bf16, or no precision."


class Disagreement(MismatchError):
    """A mismatch, with the call that shows it."""

    def __init__(
        self, message: str, entry_point: str, inputs: Sequence[np.ndarray], tolerance: float
    ) -> None:
        super().__init__(message)
        self.entry_point, self.inputs, self.tolerance = entry_point, inputs, tolerance


class Comparison:
    def __init__(self, module: Module, name: str, reference: Reference, options: Options) -> None:
        self.module, self.reference, self.entry = module, reference, entry_of(module, name)
        self.signature, self.tolerances = self.entry.signature, reference.tolerances
        # No limit for each element can hold after rounding. `rounding_loss` judges the whole.
        self.is_lossy = bool(options.roundings)
        self.remedy = _F16_REMEDY if options.precision == "f16" else ""
        self.worst, self.calls = 0.0, 0
        self.unentered = dict(reference.bodies)  # The sides and loop bodies that are yet to agree.

    @property
    def example(self) -> Arrays:
        given, specs = self.reference.example or [], self.signature.inputs
        if len(given) != len(specs):
            raise KilnError(
                f"got {len(given)} example tensors, but the program takes {len(specs)}."
            )
        return [as_array(array, spec) for array, spec in zip(given, specs)]

    def eager(self, inputs: Sequence[np.ndarray], calls: int, *, f64: bool = False) -> list[Arrays]:
        """Returns the results of up to `calls` calls in a row.

        A later one may find a cache full.
        """
        results: list[Arrays] = []
        with self.reference.restoring_state():
            for _ in range(calls):
                try:
                    results.append(self.reference.run(inputs, f64=f64))
                except Exception:
                    if not results:
                        raise
                    break
        return results

    def eager_if_valid(self, inputs: Arrays, usual: Sequence[np.ndarray] = ()) -> list[Arrays]:
        """Returns eager's results on drawn inputs, if they are finite wherever the `usual` ones
        are.
        """
        results = self.reference.trial(inputs, lambda: self.eager(inputs, 1))
        return results if results and all(map(_is_as_finite, results[0], usual)) else []

    def enters(self, inputs: Arrays, calls: int = 1) -> set[Body]:
        """Returns the sides and loop bodies that these inputs run."""
        reference = self.reference
        return reference.trial(inputs, lambda: reference.execute(inputs, calls).entered) or set()

    def compare(self, inputs: Arrays, expected: list[Arrays]) -> tuple[Arrays, list[float]]:
        """Returns what a replay of the first call should give, and within what limits."""
        self.module.reset()
        calls = [
            [
                self._check_result(inputs, call, position, *pair)
                for position, pair in enumerate(zip(self.entry.run(inputs)[0], wanted, strict=True))
            ]
            for call, wanted in enumerate(expected)
        ]
        self.calls += len(calls)
        self._keep(inputs)
        entered = self.enters(inputs, len(calls)) if self.unentered else set()
        self.unentered = {x: text for x, text in self.unentered.items() if x not in entered}
        return [result for result, _ in calls[0]], [limit for _, limit in calls[0]]

    def _keep(self, inputs: Arrays) -> None:
        engine = engine_of(self.module)
        held = sum(x.nbytes for _, arrays in [*engine.verified_calls, ("", inputs)] for x in arrays)
        if engine.on_cpu and held <= _MOST_KEPT_BYTES:
            engine.verified_calls.append((self.signature.name, [x.copy() for x in inputs]))

    def _check_result(
        self, inputs: Arrays, call: int, position: int, ours: np.ndarray, theirs: np.ndarray
    ) -> tuple[np.ndarray, float]:
        tolerance = self.tolerances[position]
        # TOSA has no 64-bit integers, and its signature says so.
        narrowed = (ours.dtype, theirs.dtype) == (np.int32, np.int64) and self.reference.is_narrowed
        if ours.dtype != theirs.dtype and not narrowed:
            raise self._disagreement(
                inputs, call, position, f"in dtype: {ours.dtype} for {theirs.dtype}"
            )
        if self.is_lossy and not dtype_of(theirs).is_float:
            return ours, tolerance
        error, passed = compare(
            ours,
            theirs,
            tolerance,
            quantized=self.reference.is_quantized,
            lossy=self.is_lossy,
            in_f64=lambda: self.reference.trial(
                inputs, lambda: self.eager(inputs, call + 1, f64=True)[call][position]
            ),
        )
        if not passed:
            amount = f"by {error:.2g} (the limit is {tolerance:g})"
            raise self._disagreement(
                inputs, call, position, amount if math.isfinite(error) else "in exact values"
            )
        if not math.isfinite(error):
            return ours, tolerance  # No limit would admit eager's result, and f64 sides with ours.
        self.worst = max(self.worst, error)
        return theirs, tolerance if error <= tolerance else 2 * error

    def _disagreement(self, inputs: Arrays, call: int, position: int, amount: str) -> Disagreement:
        name = samples.result_names(self.signature)[position]
        shapes = ", ".join("x".join(map(str, array.shape)) or "scalar" for array in inputs)
        turn = f", at call {call + 1}" if call else ""
        return Disagreement(
            f"'{name}' of {self.signature.name} differs from eager {amount}, for inputs "
            f"{shapes}{turn}.{self.remedy}",
            self.signature.name,
            inputs,
            self.tolerances[position],
        )


def _is_as_finite(result: np.ndarray, usual: np.ndarray) -> bool:
    return not dtype_of(usual).is_float or bool(
        np.isfinite(result).all() >= np.isfinite(usual).all()
    )
