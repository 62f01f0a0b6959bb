"""What the GPU tests share."""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.gpu_cases import CASES, DTYPES, dynamic_shapes
from support.helpers import slow
from torchkiln.common.errors import UnavailableError
from torchkiln.runtime.devices.hal import open_gpu

# Each case in every form, and one form of each for CI.
_FORMS = [("f32", False), ("f16", True), ("f16", False), ("f32", True)]


def each_case(quick=None):
    chosen = {
        (name, *_FORMS[i % len(_FORMS)])
        for i, name in enumerate(CASES)
        if not quick or name in quick
    }
    cases = [(name, *form) for name in CASES for form in _FORMS]
    marked = [case if case in chosen else slow(*case) for case in cases]
    return pytest.mark.parametrize(("name", "dtype", "dynamic"), marked)


def make(name, dtype, dynamic):
    model, inputs = CASES[name].make({**DTYPES, "bf16": torch.bfloat16}[dtype])
    return model, inputs, dynamic_shapes(CASES[name], model, inputs) if dynamic else None


def open_at_low_priority():
    """On lavapipe an open device's threads spin for good, which would slow every later test."""

    def open_device():
        if sys.platform == "linux":  # There, it holds for this thread and those that it starts.
            os.nice(19)
        open_gpu("vulkan")

    with ThreadPoolExecutor(1) as thread:
        thread.submit(open_device).result()


@functools.cache
def _vulkan_problem():
    try:
        open_at_low_priority()
    except UnavailableError as error:
        return f"it needs a Vulkan device, such as lavapipe from mesa-vulkan-drivers: {error}"
    return None


def require_vulkan():
    if problem := _vulkan_problem():
        pytest.skip(problem)
