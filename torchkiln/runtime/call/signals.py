"""Letting signals through while IREE runs a call.

Python runs a signal's handler as it starts any function, where no `try` of that function can catch
what the handler raises, and IREE would turn it into text. So IREE calls only native functions here.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from iree._runtime.libs import _runtime as rt

from torchkiln.common.signature import POLL


def returning(value: object) -> Callable[[Any], Any]:
    """Returns `lambda _: value`, with no Python in it."""
    return functools.partial(next, itertools.repeat(value))


def _turns(errors: list[BaseException]) -> Iterator[None]:
    """Collects what signal handlers raise.

    It is a generator, since one resumes inside its `try`.
    """
    try:
        while True:
            yield
    except GeneratorExit:
        return  # With no call, in which a handler could raise while the collector drops it.
    except BaseException as error:
        errors.append(error)
        raise


def poller(errors: list[BaseException]) -> rt.VmModule:
    """Returns the module that a loop calls in each turn.

    What a handler raises there goes to `errors`.
    """
    module, _, function = POLL.partition(".")
    next(turns := _turns(errors))
    interface = rt.PyModuleInterface(module, returning(None))
    interface.export(function, "0v_v", functools.partial(next, turns))
    return interface.create()
