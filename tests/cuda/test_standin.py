"""The stand-in itself, against the PTX ISA and against what NVIDIA's compiler and headers say."""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import standin, toolkit

from torchkiln.runtime.devices.cuda.driver import Context

RANDOM = np.random.default_rng(0)
INVALID_CONTEXT = 201


def compiled(name, folder, *flags, arch="sm_80"):
    source, ptx = Path(__file__).with_name(f"{name}.cu"), folder.mktemp(name) / "kernels.ptx"
    toolkit.run("nvcc", "-ptx", f"-arch={arch}", "-std=c++17", *flags, source, "-o", ptx)
    return ptx.read_text()


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    return compiled("probes", tmp_path_factory)


def launch(ptx, name, *arrays, threads=32, device=0):
    """Runs one block, copies every array back, and returns the driver's report."""
    driver, size = standin.library(), ctypes.c_size_t
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    addresses = [ctypes.c_void_p() for _ in arrays]
    with Context(device):
        if driver.cuModuleLoadDataEx(ctypes.byref(module), ptx.encode(), 0, None, None):
            return standin.report()
        driver.cuModuleGetFunction(ctypes.byref(function), module, name.encode())
        for address, array in zip(addresses, arrays):
            driver.cuMemAlloc(ctypes.byref(address), size(array.nbytes))
            ctypes.memmove(address, array.ctypes.data, array.nbytes)
        arguments = (ctypes.c_void_p * len(arrays))(*map(ctypes.addressof, addresses))
        driver.cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, None, arguments, None)
        driver.cuCtxSynchronize()
        for address, array in zip(addresses, arrays):
            ctypes.memmove(array.ctypes.data, address, array.nbytes)
            driver.cuMemFree(address)
        driver.cuModuleUnload(module)
    return standin.report()


def with_cutlass():
    return f"-I{toolkit.installed('cutlass_library', 'source/include')}", "--expt-relaxed-constexpr"


def test_warpgroups_agree_with_cutlass(tmp_path_factory):
    ptx = compiled("warpgroups", tmp_path_factory, *with_cutlass(), arch="sm_90a")
    a, b = RANDOM.integers(-128, 128, (2, 64, 64)).astype(np.float16)
    for name in ("plain", "transposed"):
        c = np.zeros((64, 64), np.float32)
        assert not launch(ptx, name, a, b, c, threads=128, device=1)["refusals"]
        np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64).T)
    for name in ("no_fence", "no_wait"):
        (refusal,) = launch(ptx, name, a, b, c, threads=128, device=1)["refusals"]
        assert name.replace("_", " ") in refusal


def test_pipelines_agree_with_cutlass(tmp_path_factory):
    ptx = compiled("pipelines", tmp_path_factory, *with_cutlass(), arch="sm_90a")
    matrix = RANDOM.integers(1, 128, (24, 104)).astype(np.float16)
    arrays = matrix, np.zeros(128, np.uint8), (boxes := np.zeros((2, 16, 64), np.float16))
    assert not launch(ptx, "plain", *arrays, threads=96, device=1)["refusals"]
    padded = np.pad(matrix, ((0, 8), (0, 24)))
    np.testing.assert_array_equal(boxes, [padded[:16, :64], padded[16:, 64:]])
    faults = {
        "no_fence": "no fence between a tensor map and its use",
        "no_wait": "no wait for the cp.async or TMA",
        "one_warp_waits": "no wait for the mbarrier",
        "no_release": "no wait for the",
        "wrong_bytes": "a wait that never ends",
    }
    for name, fault in faults.items():
        (refusal,) = launch(ptx, name, *arrays, threads=96, device=1)["refusals"]
        assert fault in refusal


def test_fragments_agree_with_cutlass(tmp_path_factory):
    ptx = compiled("fragments", tmp_path_factory, *with_cutlass())
    kinds = {
        "f16": (np.float16, np.float16, np.float32),
        "f16_transposed": (np.float16, np.float16, np.float32),
        "bf16": (ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float32),
        "s8": (np.int8, np.int8, np.int32),
        "u8": (np.uint8, np.int8, np.int32),
    }
    for name, (*operands, total) in kinds.items():
        depth = 32 // np.dtype(operands[0]).itemsize
        a, b = (RANDOM.integers(-128, 128, (16, depth)).astype(dtype) for dtype in operands)
        c = np.zeros((16, 16), total)
        report = launch(ptx, name, a, b.T.copy() if "transposed" in name else b, c)
        assert not report["refusals"]
        assert report["launches"][0]["instructions"]["ldmatrix"] == 2
        np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64).T)


def test_fragments_agree_with_the_ptx_isa(probes):
    """Its formulas, under "Matrix Fragments for mma.m16n8k16 with floating point type"."""
    a, b, c = (RANDOM.integers(-9, 9, shape) for shape in ((16, 16), (16, 8), (16, 8)))
    registers, found = np.zeros((32, 16), np.uint32), np.zeros((32, 4), np.float32)
    expected = np.zeros_like(found)
    for lane in range(32):
        group, column = lane >> 2, lane % 4 * 2
        own_a = [
            a[group + 8 * (i in (2, 3, 6, 7)), column + (i & 1) + 8 * (i >= 4)] for i in range(8)
        ]
        own_b = [b[column + (i & 1) + 8 * (i >= 2), group] for i in range(4)]
        places = [(group + 8 * (i >= 2), column + (i & 1)) for i in range(4)]
        registers[lane, :6] = np.array(own_a + own_b, np.float16).view(np.uint32)
        registers[lane, 6:10] = np.array([c[at] for at in places], np.float32).view(np.uint32)
        expected[lane] = [(a @ b + c)[at] for at in places]
    launch(probes, "raw_mma", registers, found)
    np.testing.assert_array_equal(found, expected)


def test_integers_branches_and_shuffles(probes):
    given = RANDOM.integers(-(2**31), 2**31, (2, 32)).astype(np.int32) >> np.int32([[0], [12]])
    found, lanes = np.zeros((12, 32), np.int32), np.arange(32)
    launch(probes, "integers", given, found)
    a, b = given[0].astype(np.int64), given[1].astype(np.int64) | 1
    steps = [int(x).bit_length() + 2 * int(x).bit_count() for x in a & 1023]
    expected = [np.trunc(a / b), np.fmod(a, b), np.trunc(a / 7), a % 2**32 // 1000, a >> (b & 31)]
    expected += [a * b >> 32, np.minimum(a, b), a.astype(np.int8), steps, a[lanes ^ 5]]
    expected += [a[np.where(lanes % 8 < 5, lanes + 3, lanes)], a[[30] * 32]]
    np.testing.assert_array_equal(found, expected)


def test_nvidias_elementary_functions(probes):
    given, found = RANDOM.normal(0, 100, 32).astype(np.float32), np.zeros((10, 32), np.float32)
    launch(probes, "floats", given, found)
    x, scaled, angles = (y.astype(np.float64) for y in (given, given / 50, given * 1000))
    expected = [np.exp(x / 64), np.sin(angles), np.log(abs(x)), np.tanh(scaled), 1 / x, np.rint(x)]
    expected += [np.floor(x), np.trunc(x), [math.erf(y) for y in scaled], np.fmod(x, 7)]
    np.testing.assert_allclose(found, expected, rtol=4e-7)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("past_the_end", "outside global memory"),
        ("past_shared_memory", "outside shared memory"),
        ("misaligned", "misaligned"),
        ("no_barrier", "no barrier between"),
        ("overwrites_too_soon", "no barrier between a read"),
        ("barrier_in_a_branch", "only part of a warp reached a barrier"),
        ("no_wait", "no wait for the cp.async or TMA"),
    ],
)
def test_a_planted_fault(probes, name, fault):
    (refusal,) = launch(probes, name, *np.ones((2, 64), np.float32), threads=64)["refusals"]
    assert fault in refusal
    assert f"in {name}" in refusal


def test_a_barrier_orders_accesses(probes):
    given, found = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
    assert not launch(probes, "barrier", given, found, threads=64)["refusals"]
    np.testing.assert_array_equal(found, np.roll(given, 32))


@pytest.mark.parametrize(
    ("known", "unknown"),
    [("ld.global.", "ld.global.mmio."), ("bar.sync", "bar.arrive"), ("%tid.x", "%clock")],
)
def test_what_it_does_not_know_is_an_error(probes, known, unknown):
    (refusal,) = launch(probes.replace(known, unknown), "rows")["refusals"]
    assert "unknown" in refusal
    assert unknown in refusal


@pytest.mark.parametrize(("name", "sectors", "conflicts"), [("rows", 4, 0), ("columns", 32, 62)])
def test_counters(probes, name, sectors, conflicts):
    (counts,) = launch(probes, name, *np.ones((2, 256), np.float32))["launches"]
    assert (counts["loads"]["sectors"], counts["loads"]["least_sectors"]) == (sectors, 4)
    assert counts["bank_conflicts"] == conflicts
    assert (counts["instructions"]["st"], counts["instructions"]["ret"]) == (2, 1)


def test_each_thread_has_its_own_context():
    def allocate():
        return standin.library().cuMemAlloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4))

    with Context(1), ThreadPoolExecutor(1) as thread:
        assert (allocate(), thread.submit(allocate).result()) == (0, INVALID_CONTEXT)
    assert standin.report()["counts"]["allocations on 1"] == 1
