"""What `x86_64.py` has, for Arm."""

from torchkiln.native.host_runtime.libc import getauxval
from torchkiln.native.host_runtime.tables import Feature
from torchkiln.targets.compat.float_mode import CONTROL_REGISTERS

FLOAT_MODE = CONTROL_REGISTERS["aarch64"]
PAUSE = "isb"
SYS_FUTEX, SYS_SCHED_GETAFFINITY = 98, 123

_AT_HWCAP, _AT_HWCAP2 = 16, 26
FEATURES = {
    "ASIMDDP": [Feature(_AT_HWCAP, 0, 0, 1 << 20)],
    "I8MM": [Feature(_AT_HWCAP2, 0, 0, 1 << 13)],
    "BF16": [Feature(_AT_HWCAP2, 0, 0, 1 << 14)],
}


def feature_bits(feature: Feature) -> int:
    return getauxval(feature.leaf)
