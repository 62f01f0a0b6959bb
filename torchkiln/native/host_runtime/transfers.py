"""The kernels for copies and fills. Their bindings are the target, the source and the length."""

from torchkiln.native.host_runtime.executor import Dispatch, Workgroup
from torchkiln.native.host_runtime.language import address_of
from torchkiln.native.host_runtime.libc import memmove, memset

WORKGROUP_BYTES = 128 << 10


def copy(_environment: int, dispatch: Dispatch, workgroup: Workgroup) -> None:
    start = workgroup.x * WORKGROUP_BYTES
    length = min(dispatch.bindings[2] - start, WORKGROUP_BYTES)
    memmove(dispatch.bindings[0] + start, dispatch.bindings[1] + start, length)


def fill(_environment: int, dispatch: Dispatch, workgroup: Workgroup) -> None:
    """The source is not an address, but eight bytes to repeat."""
    start = workgroup.x * WORKGROUP_BYTES
    length = min(dispatch.bindings[2] - start, WORKGROUP_BYTES)
    target = dispatch.bindings[0] + start
    if not dispatch.bindings[1]:
        memset(target, 0, length)
        return
    done = min(length, 8)
    memmove(target, address_of(dispatch.bindings[1]), done)
    while done < length:
        memmove(target + done, target, min(done, length - done))
        done *= 2
