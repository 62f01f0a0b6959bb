"""What Vulkan asks of the text of IREE's `executable-targets` stage."""

import re

from torchkiln.common.errors import KilnError

_MODULE = re.compile(r"#spirv\.vce<(v[\d.]+), \[([^\]]*)\], \[([^\]]*)\]> \{")
_ENTRY_POINT = re.compile(r'^ *spirv\.ExecutionMode (@\S+) "LocalSize".*$', re.MULTILINE)
_SUM = re.compile(r"(= spirv\.F(?:Add|Sub) %[\w#]+, %[\w#]+) :")
_MODE = "SignedZeroInfNanPreserve"
_CONSTANTS = re.compile(r"layout<constants = (\d+)")
_MOST_CONSTANTS = 32  # The 128 bytes that every device has. Each number takes two.


def within_push_constants(module: str) -> str:
    if (most := max(map(int, _CONSTANTS.findall(module)), default=0)) > _MOST_CONSTANTS:
        raise KilnError(
            f"a kernel needs {most // 2} dynamic sizes and offsets, and Vulkan guarantees "
            f"{_MOST_CONSTANTS // 2}. Make some sizes static."
        )
    return module


def with_exact_arithmetic(module: str) -> str:
    """Otherwise a driver may reorder sums, and assume no NaN, infinity or negative zero."""

    def requirements(found: re.Match[str]) -> str:
        extensions = ", ".join(filter(None, [found[3], "SPV_KHR_float_controls"]))
        return f"#spirv.vce<{found[1]}, [{found[2]}, {_MODE}], [{extensions}]> {{"

    asking = _ENTRY_POINT.sub(rf'\g<0>\nspirv.ExecutionMode \1 "{_MODE}", 32', module)
    return _MODULE.sub(requirements, _SUM.sub(r"\1 {no_contraction} :", asking))
