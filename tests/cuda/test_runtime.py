import ctypes
import gc
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runtime.test_state import Log
from support import standin
from support.extremes import check_sines, check_subnormals
from support.helpers import assert_close, assert_matches, build, check
from torch import nn
from torch.export import Dim

import torchkiln
from torchkiln.cli import main
from torchkiln.runtime.devices.cuda import driver
from torchkiln.runtime.devices.cuda.driver import Context
from torchkiln.targets import iree

ROWS = ({0: Dim("rows", min=0)},)


@pytest.fixture(scope="module")
def model():
    layers = nn.Linear(64, 256), nn.LayerNorm(256), nn.Linear(256, 8)
    return nn.Sequential(*layers).requires_grad_(False)


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "m.vmfb"
    standin.library()
    torchkiln.compile(model, (torch.randn(9, 64),), None, ROWS, "cuda").save(path)
    return path


def current_context():
    context = ctypes.c_void_p()
    standin.library().cuCtxGetCurrent(ctypes.byref(context))
    return context.value


def test_verification_names_the_device(file, capsys):
    assert main(["inspect", str(file)]) == 0
    assert "calls on CUDA stand-in" in capsys.readouterr().out


def test_any_thread_calls_and_frees(model, file):
    modules = [torchkiln.load(file), torchkiln.load(file)]

    def work(rows):
        module, x = modules[rows % 2], torch.randn(rows, 64)
        assert_matches(module, model, x)
        assert_close(torch.from_numpy(np.asarray(module(module.to_device(x)))), model(x))
        assert current_context() is None

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 17)))
        threads.submit(lambda: (modules.clear(), gc.collect())).result()


def test_two_devices_leave_the_callers_context_alone(model, file):
    x = torch.randn(3, 64)
    with Context(0):
        before = current_context()
        for number in (1, 0, 1):
            module = torchkiln.load(file, device=f"cuda:{number}")
            standin.report()
            assert_matches(module, model, x)
            report = standin.report()
            assert f"allocations on {1 - number}" not in report["counts"]
            assert not report["refusals"]
            assert module.to_device(x).__dlpack_device__() == (2, number)
            assert current_context() == before
    on_first = torchkiln.load(file).to_device(x)
    assert_close(torch.from_numpy(np.asarray(module(on_first))), model(x))


def test_a_device_that_is_not_there(file):
    with pytest.raises(torchkiln.KilnError, match=r"cannot open.*cuda://2.*INVALID_DEVICE"):
        torchkiln.load(file, device="cuda:2")(torch.ones(1, 64))
    standin.report()


def test_a_module_for_hopper_alone_names_the_remedy(model, tmp_path):
    x = torch.randn(3, 64)
    module = torchkiln.compile(model, (x,), target="cuda", arch="sm_90a")
    with pytest.raises(torchkiln.KilnError, match=r"for sm_90a alone.*--arch sm_89"):
        module(x)
    module.save(tmp_path / "m.vmfb")
    assert_matches(torchkiln.load(tmp_path / "m.vmfb", device=standin.HOPPER), model, x)


def test_empty_tensors():
    def function(x, y, z):
        both = torch.cat([x, y, x, y, x])
        attended = F.scaled_dot_product_attention(y[None], x[None], x[None])
        return both, x.sum(0), x.T @ x, x.T.softmax(1), (x @ y.T).relu(), z.T + 1, attended

    y, rows = torch.randn(5, 8), ROWS[0]
    inputs = torch.randn(3, 8), y, torch.randn(3, 4)
    module = check(function, *inputs, dynamic=(rows, None, rows), target="cuda")
    for count in (0, 1, 0, 7):
        assert_matches(module, function, torch.randn(count, 8), y, torch.randn(count, 4))


def test_empty_tensors_in_kernels_of_irees():
    def function(x, y):
        chosen = y[y[:, 0] > 0].double()
        return x @ x.T, x.T @ x, (x @ y.double().T).softmax(1), x.sum(0), chosen @ chosen.T

    x, y = torch.randn(3, 8).double(), torch.randn(4, 8).abs()
    module = build(function, x, y, dynamic=(ROWS[0], None), target="cuda")
    for rows, sign in itertools.product((0, 5, 1), (-1, 1)):
        assert_matches(module, function, torch.randn(rows, 8).double(), sign * y)


def test_iree_still_launches_an_empty_grid(monkeypatch):
    """If it no longer does, delete `empty_grids.py`. Files of earlier releases also fail so."""

    def function(x, y):
        return x @ x.T, y + 1

    monkeypatch.setattr(iree, "skipping_empty_grids", lambda text: text)
    x, y = torch.randn(3, 8).double(), torch.randn(4)
    module = build(function, x, y, dynamic=(ROWS[0], None), target="cuda")
    with pytest.raises(torchkiln.KilnError, match="input 'inputs_0' is empty"):
        module(x[:0], y)
    assert "an empty grid" in standin.report()["refusals"][0]
    assert_matches(module, function, x, y)


def test_after_warming_up_a_call_allocates_nothing(model, file):
    module = torchkiln.load(file)
    resident = module.to_device(torch.randn(33, 64))

    def calls():
        for rows in (33, 34, 35, 8):
            assert_matches(module, model, torch.randn(rows, 64))
            module(resident).__dlpack__()

    for _ in range(3):
        calls()
    assert not standin.report()["counts"].get("write-combined bytes")
    calls()
    assert not [name for name in standin.report()["counts"] if "Alloc" in name or "Free" in name]


def test_memory_that_is_shared_is_not_reused(model, file):
    module, x = torchkiln.load(file), torch.randn(4, 64)
    kept = module(module.to_device(x))
    capsule = module(module.to_device(x)).__dlpack__()
    for _ in range(4):
        module(module.to_device(x + 1))
    shared = ctypes.string_at(pointer_in(capsule), 4 * 8 * 4)
    for result in (np.asarray(kept), np.frombuffer(shared, np.float32).reshape(4, 8)):
        assert_close(torch.tensor(result), model(x))


def test_a_result_is_copied_only_if_something_else_holds_it():
    weight = torch.randn(3, 100)

    def function(x):
        return (y := x * weight), y, x, weight, x > 0

    x = torch.randn(3, 100)
    module = build(function, x, target="cuda")
    module(resident := module.to_device(x))
    results = module(resident)
    spans = [module._engine.session().device.addresses(y._view) for y in (*results[:4], resident)]
    assert all(spans)
    assert not any(a[0] in b for a, b in itertools.permutations(spans, 2))
    assert_close([torch.from_numpy(np.asarray(y)) for y in results], function(x))
    plain = build(torch.relu, x, target="cuda")
    standin.launches_of(plain, resident)
    plain(resident)
    assert "cuMemcpyAsync" not in standin.report()["counts"]


def test_idle_memory_gives_way(file):
    module, megabyte = torchkiln.load(file), 1 << 20
    module.to_device(np.zeros(1, np.uint8))
    room = standin.report()["used_bytes"] + 40 * megabyte
    standin.library().standin_set_capacity(ctypes.c_uint64(room))
    try:
        for size in (30, 20, 25):
            array = np.arange(size * megabyte // 4, dtype=np.int32)
            np.testing.assert_array_equal(module.to_device(array), array)
        with pytest.raises(torchkiln.KilnError, match="not enough memory"):
            module.to_device(np.zeros(2 * room, np.uint8))
    finally:
        standin.library().standin_set_capacity(ctypes.c_uint64(4 << 30))
    assert all("out of memory" in refusal for refusal in standin.report()["refusals"])


@pytest.mark.parametrize(
    ("function", "successes"),
    [("cuLaunchKernel", 0), ("cuLaunchKernel", 2), ("cuMemcpyHtoDAsync", 0)],
)
def test_a_failed_call_leaves_the_device_working(model, file, function, successes):
    log, x = Log(), torch.randn(5, 64)
    stateful = build(log, torch.ones(3), torch.tensor([0]), target="cuda")
    module = torchkiln.load(file)
    assert_matches(stateful, log, torch.randn(3), torch.tensor([1]))
    resident = module(module.to_device(x))
    standin.library().standin_fail(function.encode(), successes)
    with pytest.raises(torchkiln.KilnError, match="the call failed"):
        module(x)
    assert_matches(module, model, x)
    assert_matches(stateful, log, torch.randn(3), torch.tensor([2]))
    assert_close(torch.from_numpy(np.asarray(resident)), model(x))


def test_a_call_that_the_module_aborts_leaks_nothing():
    table = torch.randn(48)

    def function(x, count):
        return x + table, torch.ones(count.item())

    x = torch.randn(48)
    module, used = build(function, x, torch.tensor(3), target="cuda"), []
    for _ in range(3):
        assert_matches(module, function, x, torch.tensor(5))
        with pytest.raises(torchkiln.KilnError, match="Use smaller sizes"):
            module(x, torch.tensor(1 << 50))
        gc.collect()
        report = standin.report()
        assert not report["refusals"]
        used.append(report["used_bytes"])
    assert used[1] == used[2]


def test_external_weights_are_not_left_page_locked(model, tmp_path):
    x = torch.randn(2, 64)
    build(model, x, target="cuda", weights="w.safetensors").save(tmp_path / "m.vmfb")
    module = torchkiln.load(tmp_path / "m.vmfb")
    (tmp_path / "w.safetensors").unlink()
    before = standin.report()["locked_bytes"]
    assert_matches(module, model, x)
    assert standin.report()["locked_bytes"] <= before


class ManyTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, *others):
        steps = [x.sin()]
        for other in others[:11]:
            steps.append(steps[-1] * other)
        gate, up = self.gate(x), self.up(x)
        for i, other in enumerate(others):
            gate, up = (gate * other, up) if i % 2 else (gate, up + other)
        attended = F.scaled_dot_product_attention(x[None], x[None], x[None], others[0])[0]
        return steps[-1].softmax(1), *steps[-6:], gate * up, sum(others, attended)


def test_no_kernel_takes_more_buffers_than_the_driver_binds():
    check(ManyTensors(), *torch.randn(20, 16, 16).clone().unbind(), target="cuda")
    grid = torch.rand(1, 3, 4, 2) * 2 - 1
    bicubic = partial(
        torch.grid_sampler_2d, interpolation_mode=2, padding_mode=0, align_corners=True
    )
    check(bicubic, torch.randn(1, 2, 5, 5), grid, target="cuda")


def run_alone(file, tmp_path, **environment):
    np.save(tmp_path / "x.npy", np.ones((2, 64), np.float32))
    command = [sys.executable, "-m", "torchkiln", "run", file, "x.npy"]
    return subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
    )


def test_a_driver_that_has_only_its_versioned_name(file, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(standin.FOLDER / "libcuda.so.1")
    done = run_alone(file, tmp_path, LD_LIBRARY_PATH=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")


REPEATED = """
import ctypes, sys, numpy, torchkiln
ctypes.CDLL("libcuda.so")
module, x = torchkiln.load(sys.argv[1]), numpy.ones((2, 64), numpy.float32)
assert len({module(x).tobytes() for _ in range(9)}) == 1
assert module._engine.session().device.interceptor is None
"""


def test_a_process_that_has_loaded_the_driver_under_irees_name(file):
    environment = os.environ | {"LD_LIBRARY_PATH": str(standin.FOLDER)}
    subprocess.run([sys.executable, "-c", REPEATED, file], env=environment, check=True)


def test_mpi_variables_change_nothing(file, tmp_path):
    mpi = dict.fromkeys(("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_RANK", "MPIEXEC_HOSTNAME"), "7")
    done = run_alone(file, tmp_path, LD_LIBRARY_PATH=str(standin.FOLDER), **mpi)
    assert (done.returncode, done.stderr) == (0, "")


def test_bench_times_calls_and_kernels(file, capsys):
    assert main(["bench", str(file), "--seconds", "0.01", "--profile", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["profile"]
    assert {"matmul", "layer_norm"} <= {x["op"] for x in rows}
    assert all(x["dispatches"] == 1 and x["seconds"] > 0 for x in rows)


def pointer_in(capsule):
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_void_p.from_address(tensor).value


def queue(kind, target, source, count):
    """A copy on another library's stream, which nothing waits for. Returns that stream."""
    stream = driver.make("cuStreamCreate", 1)
    driver.call(f"cuMemcpy{kind}Async_v2", *map(driver.Word, (target, source, count)), stream)
    return stream


def test_the_stand_in_works_only_when_something_waits(file):
    array, read = torchkiln.load(file).to_device(np.ones(4, np.float32)), np.zeros(4, np.float32)
    with Context(0):
        stream = queue("DtoH", read.ctypes.data, pointer_in(array.__dlpack__()), read.nbytes)
        assert not read.any()
        driver.call("cuStreamSynchronize", stream)
    assert read.all()


def test_a_result_that_another_library_is_yet_to_read_is_not_overwritten(model, file):
    module, read = torchkiln.load(file), np.zeros((4, 8), np.float32)
    for x in torch.randn(8, 4, 64):  # The later ones are replayed.
        given, other = module.to_device(x), module.to_device(x + 1)
        with Context(0):
            # As torch does, it lets go of the tensor once its work is queued.
            address = pointer_in(module(given).__dlpack__())
            stream = queue("DtoH", read.ctypes.data, address, read.nbytes)
            module(other)
            driver.call("cuStreamSynchronize", stream)
        assert_close(torch.tensor(read), model(x))


def test_a_write_that_another_library_has_queued_is_waited_for(model, file):
    module, x = torchkiln.load(file), torch.randn(4, 64)
    shared = module.to_device(x * 0)
    with Context(0):
        queue("HtoD", pointer_in(shared.__dlpack__()), x.data_ptr(), x.nbytes)
    assert_close(torch.from_numpy(np.asarray(module(shared))), model(x))


def test_extreme_values():
    check_sines(torch.float32, torch.float64, target="cuda")
    check_subnormals(target="cuda")
