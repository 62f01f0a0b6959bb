"""What IREE's Vulkan driver gets wrong, or does not check."""

import ctypes
import functools
import re
import struct
import sys
from typing import NamedTuple

import numpy as np

from torchkiln.common.errors import UnavailableError
from torchkiln.common.gpus import COOPERATIVE_SIDES

_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(
    sys.platform, "libvulkan.so.1"
)
_VERSION_1_1 = 1 << 22 | 1 << 12
_INSTANCE_INFO, _PROPERTIES, _SUBGROUP_PROPERTIES = 1, 1000059001, 1000094000
_MOST_LISTED, _EXTENSION_BYTES = 1024, 260
_MATRIX, _MATRIX_PROPERTIES = struct.Struct("IP9I0P"), 1000506001
_F16_INTO_F32 = [
    0,
    0,
    1,
    1,
    0,
    3,
]  # The types of A, B, C and the result; no saturation; a subgroup.


def replays_copies(image: np.ndarray) -> bool:
    """Returns whether a module reuses command buffers that copy, as the first release's can.

    The driver replays such a copy to the first call's memory, so only a first call is right.
    """
    imports = (rb"hal\.device\.queue\.execute\.indirect\0", rb"hal\.command_buffer\.copy_buffer\0")
    return all(re.search(name, image.data) for name in imports)


def _structure(layout: str, *fields: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack(layout, *fields), 2048)


class Features(NamedTuple):
    subgroup: int
    cooperative_sides: set[int]  # Of the square fragments of f16 that it multiplies into f32.


def _cooperative_sides(loader: ctypes.CDLL, instance: ctypes.c_void_p, device: int) -> set[int]:
    handle, count = ctypes.c_void_p(device), ctypes.c_uint32(_MOST_LISTED)
    extensions = ctypes.create_string_buffer(_MOST_LISTED * _EXTENSION_BYTES)
    loader.vkEnumerateDeviceExtensionProperties(handle, None, ctypes.byref(count), extensions)
    if b"VK_KHR_cooperative_matrix\0" not in extensions.raw:
        return set()
    loader.vkGetInstanceProcAddr.restype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
    ask = loader.vkGetInstanceProcAddr(
        instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    )
    blank, count.value = _MATRIX.pack(_MATRIX_PROPERTIES, *[0] * 10), _MOST_LISTED
    ask(handle, ctypes.byref(count), found := ctypes.create_string_buffer(blank * _MOST_LISTED))
    rows = _MATRIX.iter_unpack(found.raw[: count.value * _MATRIX.size])
    return {m for _, _, m, n, k, *kind in rows if m == n == k and kind == _F16_INTO_F32}


@functools.cache
def features() -> list[Features]:
    """Returns each device's features, in the loader's order. IREE does not check them."""
    loader, instance = ctypes.CDLL(_LOADER), ctypes.c_void_p()
    application = _structure("IPPIPII", 0, 0, 0, 0, 0, 0, _VERSION_1_1)
    creation = _structure("IPIP", _INSTANCE_INFO, 0, 0, ctypes.addressof(application))
    if loader.vkCreateInstance(creation, None, ctypes.byref(instance)):
        return []
    count, devices = ctypes.c_uint32(_MOST_LISTED), (ctypes.c_void_p * _MOST_LISTED)()
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
    found = []
    for device in filter(None, devices[: count.value]):
        subgroups = _structure("I", _SUBGROUP_PROPERTIES)
        properties = _structure("IP", _PROPERTIES, ctypes.addressof(subgroups))
        loader.vkGetPhysicalDeviceProperties2(ctypes.c_void_p(device), properties)
        size = struct.unpack_from("IPI", subgroups.raw)[2]
        found.append(Features(size, _cooperative_sides(loader, instance, device)))
    loader.vkDestroyInstance(instance, None)
    return found


def require_arch(arch: str, number: int) -> None:
    """Refuses a device on which the code for this `--arch` would be wrong."""
    if not (named := re.fullmatch(r"(subgroup|coopmat)(\d+)", arch)):
        return
    for size, sides in features()[number : number + 1]:
        if size != int(named[2]):
            raise UnavailableError(
                f"the module is for {arch}, but this device's subgroups have {size} "
                "threads, so its sums would be wrong. Compile it with --arch generic."
            )
        if named[1] == "coopmat" and (side := COOPERATIVE_SIDES[size]) not in sides:
            raise UnavailableError(
                f"the module is for {arch}, but this device has no cooperative matrices of "
                f"{side} × {side} in f16. Compile it with --arch subgroup{size}."
            )
