"""Finding out whether a call uses a value, by running it with a marker in that value's place."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torchkiln.frontend.export.attributes import Slot
from torchkiln.verify.reference import Arrays, Reference

_UPDATES = ("add", "append", "appendleft", "extend", "insert", "update")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_USES = (
    *("bool", "int", "index", "float", "len", "iter", "next", "contains", "getitem", "call"),
    *("lt", "le", "gt", "ge", "eq", "ne", "hash", "neg", "abs", "array", "str", "format"),
)


class _Used(BaseException):
    """Ends a call that uses the marker.

    It is not an Exception, so that the model cannot swallow it.
    """


class _Taint:
    """The marker. It can be updated and computed with, as a log is. Any other use ends the call."""

    def __init__(self, name: str, kind: type) -> None:
        self._name, self._kind = name, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _stay(self, *_: Any) -> "_Taint":
        return self

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        raise _Used(self._name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `nn.Module` asks such things of whatever is assigned to it.
            raise AttributeError(name)
        return self._stay if name in _UPDATES else self._use()

    @classmethod
    def __torch_function__(cls, _func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Used(*_names_in([args, kwargs])[:1])


for _name in (*_ARITHMETIC, *(f"r{x}" for x in _ARITHMETIC), "setitem"):
    setattr(_Taint, f"__{_name}__", _Taint._stay)
for _name in _USES:
    setattr(_Taint, f"__{_name}__", _Taint._use)


def _names_in(nest: Any) -> list[str]:
    if type(nest) is _Taint:
        return [nest._name]
    items = nest.values() if isinstance(nest, Mapping) else nest
    is_nest = isinstance(nest, Mapping | list | tuple)
    return [name for item in items for name in _names_in(item)] if is_nest else []


def first_used(reference: Reference, inputs: Arrays, slots: Sequence[Slot]) -> str | None:
    """Returns the name of a slot whose present value a call uses, other than to update it."""
    if not slots:
        return None
    with reference.restoring_state():
        for slot in slots:
            slot.put(_Taint(slot.name, type(slot.holder.entries()[slot.key])))
        try:
            return next(iter(_names_in(reference.results(inputs))), None)
        except _Used as use:
            return use.args[0] if use.args else slots[0].name
        except Exception:  # Native code has refused the marker.
            return slots[0].name
