"""CUDA refuses to launch an empty grid, and IREE skips only one that is zero along every axis.

The kernels that IREE generates get a grid such as 0 by 1 by 1 when their result is empty.
"""

import itertools
import re

from torchkiln.targets.compat.edits import edit

_CALLS = r"vm\.call\S* @hal\.command_buffer\.dispatch\("
_DISPATCH = re.compile(
    rf"^(.* {_CALLS}(?:%[\w-]+, ){{3}})(%[\w-]+), (%[\w-]+), (%[\w-]+)(?=, %[\w-]+, \[)",
    re.MULTILINE,
)


def skipping_empty_grids(vm_module: str) -> str:
    """Zeroes all of a grid if any axis is zero, in the text of a module in IREE's `vm` dialect."""
    numbers = itertools.count()

    def amended(call: re.Match[str]) -> str:
        name, (start, x, y, z) = f"%kiln_grid{next(numbers)}", call.groups()
        return f"""
            {name}_xy = vm.min.i32.u {x}, {y} : i32
            {name}_least = vm.min.i32.u {name}_xy, {z} : i32
            {name}_x = vm.select.i32 {name}_least, {x}, {name}_least : i32
            {name}_y = vm.select.i32 {name}_least, {y}, {name}_least : i32
            {name}_z = vm.select.i32 {name}_least, {z}, {name}_least : i32
        {start}{name}_x, {name}_y, {name}_z"""

    return edit(vm_module, _DISPATCH, amended, one_for_each=_CALLS, what="its dispatches")
