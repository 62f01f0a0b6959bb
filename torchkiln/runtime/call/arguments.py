"""From a call's arguments to its tensors, and from its results back to the model's structure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.common.dtypes import BOOL, BY_NAME, DType, find_dtype
from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.expressions import evaluate
from torchkiln.common.signature import Signature, TensorSpec, Tree
from torchkiln.common.torch_tensors import is_torch_tensor, to_array


def flatten(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the value given for each of the signature's inputs."""
    parameters = {parameter.name: parameter for parameter in signature.parameters}
    if len(args) > len(parameters):
        raise KilnError(
            f"got {len(args)} arguments, but the module takes {', '.join(parameters) or 'none'}."
        )
    given = dict(zip(parameters, args))
    for name, value in kwargs.items():
        if name not in parameters:
            raise KilnError(f"the module has no input '{name}'. {did_you_mean(name, parameters)}")
        if name in given:
            raise KilnError(f"input '{name}' was given twice.")
        given[name] = value
    found: list[Any] = [None] * len(signature.inputs)
    for name, parameter in parameters.items():
        if name in given:
            _collect(parameter.tree, given[name], name, found)
        elif not parameter.tree.keys() & {"constant", "float", "tensor"}:
            raise KilnError(f"input '{name}' is missing. The module takes {', '.join(parameters)}.")
    return complete(signature, found)


def complete(signature: Signature, values: list[Any]) -> list[Any]:
    """Fills in the inputs that may be left out, which are None."""
    fills = {x.tree["tensor"]: x.fill for x in signature.parameters if x.fill is not None}
    for position, spec in enumerate(signature.inputs):
        if values[position] is None and position not in fills:
            raise KilnError(f"input '{spec.name}' is missing; expected {spec}.")
        if values[position] is None:
            shape = as_array(values[0], signature.inputs[0]).shape
            values[position] = np.full(shape, fills[position], BY_NAME[spec.dtype].numpy)
    return values


def _collect(tree: Tree, value: Any, path: str, found: list[Any]) -> None:
    ((kind, content),) = tree.items()
    if kind == "tensor":
        found[content] = value
    elif kind in ("constant", "float"):
        fixed = float(content) if kind == "float" else content
        plain = value.item() if isinstance(value, np.generic) else value
        is_plain = isinstance(plain, bool | int | float | str | None)
        if not (plain == fixed if is_plain else str(plain) == fixed) and repr(plain) != repr(fixed):
            got = repr(plain)[:40] if is_plain else f"a {type(value).__name__}"
            raise KilnError(f"input '{path}' is {got}, but it was fixed at {fixed!r} by compiling.")
    elif kind == "dict":
        keys = [key for key, _ in content]
        value = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
        if value is None or {
            key for key, item in value.items() if item is not None or key in keys
        } != set(keys):
            raise KilnError(f"input '{path}' must be a dict with the keys {keys}.")
        for key, child in content:
            _collect(child, value[key], f"{path}.{key}", found)
    else:
        if not isinstance(value, list | tuple) or len(value) != len(content):
            raise KilnError(f"input '{path}' must be a {kind} of {len(content)} items.")
        for position, (child, item) in enumerate(zip(content, value)):
            _collect(child, item, f"{path}.{position}", found)


def as_array(value: Any, spec: TensorSpec) -> np.ndarray:
    """Converts an argument to an array of the input's dtype, if that leaves its values what
    they were.
    """
    try:
        array = to_array(value) if is_torch_tensor(value) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError, OverflowError, RecursionError):
        raise KilnError(
            f"input '{spec.name}' is not an array of numbers; expected {spec}."
        ) from None
    if np.ma.is_masked(value):
        raise KilnError(f"input '{spec.name}' has masked elements. Fill them first.")
    wanted = BY_NAME[spec.dtype]
    if array.dtype == wanted.numpy:
        return array
    given = find_dtype(array.dtype.newbyteorder("=") if array.dtype.kind in "biuf" else array.dtype)
    is_python = isinstance(value, list | tuple | int | float)
    if given is None or not (
        _same_kind(given, wanted) or (is_python and _reads_as(array, given, wanted))
    ):
        got = given or (
            array.dtype if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        )
        raise KilnError(f"input '{spec.name}' is {got}; expected {wanted}. Convert it first.")
    with np.errstate(all="ignore"):
        converted = array.astype(wanted.numpy)
        overflows = (
            np.isinf(converted) != np.isinf(array) if wanted.is_float else converted != array
        )
    if overflows.any():
        raise KilnError(
            f"input '{spec.name}' holds {array[overflows][0]}, which does not fit in {wanted}."
        )
    return converted


def _same_kind(given: DType, wanted: DType) -> bool:
    return given.is_float == wanted.is_float and (given is BOOL) == (wanted is BOOL)


def _reads_as(array: np.ndarray, given: DType, wanted: DType) -> bool:
    """Returns whether a Python list may serve as this dtype: `[1, 2]` as floats, and `[]` as
    anything.
    """
    return not array.size or (wanted.is_float and given is not BOOL)


def rebuild(tree: Tree, tensors: Sequence[Any], symbols: Mapping[str, int]) -> Any:
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: rebuild(child, tensors, symbols) for key, child in content}
    if kind in ("tuple", "list"):
        items = [rebuild(child, tensors, symbols) for child in content]
        return tuple(items) if kind == "tuple" else items
    if kind == "size":
        return evaluate(content, symbols.__getitem__)
    return float(content) if kind == "float" else content


def raise_if_failed(signature: Signature, status: np.ndarray) -> None:
    """Raises a failed check's message. `status` is the number of the first that failed, or -1."""
    if (failed := int(status)) >= 0:
        remedy = " Call reset() before the next call." if signature.overwritten_state else ""
        raise KilnError(f"{signature.checks[failed]}.{remedy}")
