"""Vulkan cannot bind an empty buffer, even for a kernel that does not run.

So each allocation gets a word to spare, and each binding and view takes at least a word.
"""

import itertools
import re

from torchkiln.targets.compat.edits import StaleWorkaround, edit

_WORD = 4
# By function: each argument that is a length in bytes, and the op that changes it.
_LENGTHS = {
    "device.queue.alloca": (re.compile(r"(%\w+)(?=, %\w+\)$)"), "add.i64"),
    "buffer_view.create": (re.compile(r"(%\w+)(?=, %\w+, %\w+, \[)"), "max.i64.s"),
    "command_buffer.dispatch": (re.compile(r"(%\w+)(?=\)(?:, \(|\]))"), "max.i64.s"),
}
_CALL = re.compile(
    rf"^(.* vm\.call\S* @hal\.({'|'.join(_LENGTHS)})\(.*?\))(?= (?:: \(|{{))", re.MULTILINE
)
_STATIC = re.compile(r"%c[1-9]\w*")  # As IREE names a constant that is not zero.


def without_empty_buffers(vm_module: str) -> str:
    """Edits the text of a module in IREE's `vm` dialect."""
    numbers = itertools.count()

    def amended(call: re.Match[str]) -> str:
        (lengths, op), before = _LENGTHS[call[2]], []

        def length(old: re.Match[str]) -> str:
            if _STATIC.fullmatch(old[0]):
                return old[0]
            word, new = (f"%kiln{next(numbers)}" for _ in range(2))
            before.append(
                f"{word} = vm.const.i64 {_WORD}\n{new} = vm.{op} {old[0]}, {word} : i64\n"
            )
            return new

        line, count = lengths.subn(length, call[1])
        if not count and not call[1].endswith("[])"):  # A dispatch may have no bindings.
            raise StaleWorkaround("a buffer's length")
        return "".join(before) + line

    calls = rf"vm\.call\S* @hal\.(?:{'|'.join(_LENGTHS)})\("
    return edit(vm_module, _CALL, amended, one_for_each=calls, what="its calls on buffers")
