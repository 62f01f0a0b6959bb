"""Metal and Vulkan kernels address a buffer in 32 bits, so a call must allocate no larger one.

Only IREE's output knows these sizes, since it packs many tensors into one buffer.
"""

import itertools
import re

from torchkiln.common.signature import ABORTED
from torchkiln.targets.compat.edits import edit

MOST_BYTES = 2**31 - 1
_TOO_LARGE = "a buffer would take 2 GiB or more, which the target cannot address. Use smaller sizes"
_ALLOCATION = re.compile(
    r"^.* vm\.call @hal\.device\.queue\.alloca\([^()]*, (%[\w-]+), %[\w-]+\)", re.MULTILINE
)
_RESOURCE_EXHAUSTED = 8


def with_size_checks(vm_module: str) -> str:
    """Adds a check before each allocation, in the text of a module in IREE's `vm` dialect."""
    numbers = itertools.count()

    def checked(call: re.Match[str]) -> str:
        name = f"%kiln_size{next(numbers)}"
        return f"""
            {name}_most = vm.const.i64 {MOST_BYTES}
            {name}_fails = vm.cmp.lt.i64.u {name}_most, {call[1]} : i64
            {name}_status = vm.const.i32 {_RESOURCE_EXHAUSTED}
            vm.cond_fail {name}_fails, {name}_status, "{ABORTED}{_TOO_LARGE}{ABORTED}"
        {call[0]}"""

    calls = r"vm\.call\S* @hal\.device\.queue\.alloca"
    return edit(vm_module, _ALLOCATION, checked, one_for_each=calls, what="its allocations")
