"""Asking Vulkan for IEEE arithmetic.

Otherwise a driver may reassociate sums, and assume that no NaN, infinity or negative zero occurs.
"""

import re

_MODULE = re.compile(r"#spirv\.vce<(v[\d.]+), \[([^\]]*)\], \[([^\]]*)\]> \{")
_ENTRY_POINT = re.compile(r'^ *spirv\.ExecutionMode (@\S+) "LocalSize".*$', re.MULTILINE)
_SUM = re.compile(r"(= spirv\.F(?:Add|Sub) %[\w#]+, %[\w#]+) :")
_MODE = "SignedZeroInfNanPreserve"


def with_exact_arithmetic(module: str) -> str:
    """The text of IREE's `executable-targets` stage."""

    def requirements(found: re.Match[str]) -> str:
        extensions = ", ".join(filter(None, [found[3], "SPV_KHR_float_controls"]))
        return f"#spirv.vce<{found[1]}, [{found[2]}, {_MODE}], [{extensions}]> {{"

    asking = _ENTRY_POINT.sub(rf'\g<0>\nspirv.ExecutionMode \1 "{_MODE}", 32', module)
    return _MODULE.sub(requirements, _SUM.sub(r"\1 {no_contraction} :", asking))
