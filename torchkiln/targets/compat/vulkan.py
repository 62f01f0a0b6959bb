"""Edits and checks of the SPIR-V in IREE's `executable-targets` stage, for Vulkan."""

import re

from torchkiln.common.errors import KilnError
from torchkiln.targets.compat.edits import StaleWorkaround, edit

_MODULE = re.compile(r"#spirv\.vce<(v[\d.]+), \[([^\]]*)\], \[([^\]]*)\]> \{")
_ENTRY_POINT = re.compile(r'^ *spirv\.ExecutionMode (@\S+) "LocalSize".*$', re.MULTILINE)
_SUM = re.compile(r"(= spirv\.F(?:Add|Sub) %[\w#]+, %[\w#]+) :")
_MODE = "SignedZeroInfNanPreserve"
_CONSTANTS = re.compile(r"layout<constants = (\d+)")
_MOST_CONSTANTS = 32  # The 128 bytes that every device has. Each number takes two.


def within_push_constants(module: str) -> str:
    counts = _CONSTANTS.findall(module)
    if "PushConstant>" in module and not counts:
        raise StaleWorkaround("its push constants")
    if (most := max(map(int, counts), default=0)) > _MOST_CONSTANTS:
        raise KilnError(
            f"a kernel needs {most // 2} dynamic sizes and offsets, and Vulkan guarantees "
            f"{_MOST_CONSTANTS // 2}. Make some sizes static."
        )
    return module


def with_exact_arithmetic(module: str) -> str:
    """Forbids a driver to reorder sums, or to assume that there is no NaN, infinity or negative
    zero.
    """

    def requirements(found: re.Match[str]) -> str:
        extensions = ", ".join(filter(None, [found[3], "SPV_KHR_float_controls"]))
        return f"#spirv.vce<{found[1]}, [{found[2]}, {_MODE}], [{extensions}]> {{"

    mode = rf'\g<0>\nspirv.ExecutionMode \1 "{_MODE}", 32'
    module = edit(
        module, _ENTRY_POINT, mode, one_for_each=r"spirv\.EntryPoint ", what="SPIR-V kernels"
    )
    exact = r"\1 {no_contraction} :"
    module = edit(module, _SUM, exact, one_for_each=r"spirv\.F(?:Add|Sub) ", what="SPIR-V sums")
    return edit(
        module, _MODULE, requirements, one_for_each=r"spirv\.module ", what="SPIR-V modules"
    )
