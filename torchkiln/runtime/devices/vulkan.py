"""What IREE's Vulkan driver gets wrong, or does not check."""

import ctypes
import functools
import re
import struct
import sys

import numpy as np

_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(
    sys.platform, "libvulkan.so.1"
)
_VERSION_1_1 = 1 << 22 | 1 << 12
_INSTANCE_INFO, _PROPERTIES, _SUBGROUP_PROPERTIES = 1, 1000059001, 1000094000
_MOST_DEVICES = 64


def replays_copies(image: np.ndarray) -> bool:
    """Returns whether a module reuses command buffers that copy, as the first release's can.

    The driver replays such a copy to the first call's memory, so only a first call is right.
    """
    imports = (rb"hal\.device\.queue\.execute\.indirect\0", rb"hal\.command_buffer\.copy_buffer\0")
    return all(re.search(name, image.data) for name in imports)


def _structure(layout: str, *fields: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack(layout, *fields), 2048)


@functools.cache
def subgroup_sizes() -> list[int]:
    """Returns each device's subgroup size, in the loader's order. IREE does not check it."""
    loader, instance = ctypes.CDLL(_LOADER), ctypes.c_void_p()
    application = _structure("IPPIPII", 0, 0, 0, 0, 0, 0, _VERSION_1_1)
    creation = _structure("IPIP", _INSTANCE_INFO, 0, 0, ctypes.addressof(application))
    if loader.vkCreateInstance(creation, None, ctypes.byref(instance)):
        return []
    count, devices = ctypes.c_uint32(_MOST_DEVICES), (ctypes.c_void_p * _MOST_DEVICES)()
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
    sizes = []
    for device in devices[: count.value]:
        subgroups = _structure("I", _SUBGROUP_PROPERTIES)
        properties = _structure("IP", _PROPERTIES, ctypes.addressof(subgroups))
        loader.vkGetPhysicalDeviceProperties2(ctypes.c_void_p(device), properties)
        sizes.append(struct.unpack_from("IPI", subgroups.raw)[2])
    loader.vkDestroyInstance(instance, None)
    return sizes
