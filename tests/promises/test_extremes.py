"""The largest and the smallest numbers, empty selections, and sizes that no machine holds."""

import math
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fuzz.control import scan
from support import metal
from support.catalog.detection import ops, regions
from support.extremes import check_sines, check_subnormals
from support.helpers import Function, assert_close, assert_matches, build, check
from torch.export import Dim

import torchkiln
from torchkiln import KilnError
from torchkiln.runtime.memory import buffers

both_routes = pytest.mark.parametrize("portable", [False, True])


@both_routes
def test_sines_of_any_angle(portable):
    check_sines(torch.float32, torch.float64, portable=portable)


@both_routes
def test_subnormal_numbers_are_not_zero(portable):
    check_subnormals(portable=portable)
    assert np.float32(1e-39) * np.float32(2) > 0  # The caller's own mode is as it was.


def test_the_angle_of_a_real_bin():
    def phases(x):
        spectra = torch.fft.rfft(x), torch.fft.fft(x[..., :15]), torch.fft.rfft2(x)
        return [y.angle()[:, ::3, :: 50 if y.size(-1) > 15 else 15] for y in spectra]

    check(phases, torch.randn(64, 6, 100))


def test_the_median_of_nothing():
    x, counts = torch.rand(9), torch.arange(9)
    module = check(
        lambda x, n: (x[x > 0].median(), x[x > 0].nanmedian(), n[x > 0].median()), x, counts
    )
    assert_close(module(-x, counts), (torch.tensor(math.nan),) * 2 + (counts[:0].median(),))
    for pick in (
        lambda y: y.median(dim=0).values,
        lambda y: y.kthvalue(2).values,
        lambda y: y.topk(2).values,
    ):
        module = check(lambda x, pick=pick: pick(x[x > 0]), x)
        with pytest.raises(KilnError, match=r"test_extremes.py:\d+"):
            module(-x)


@both_routes
def test_a_scatter_whose_updates_are_its_destination(portable):
    def function(x, index):
        made = F.avg_pool1d(x, 2), F.conv1d(x, torch.arange(32.0).view(4, 4, 2), stride=2)
        return [y.scatter_add(2, index, y) for y in made]

    check(function, torch.randn(2, 4, 12), torch.randint(6, (2, 4, 6)), portable=portable)


def ones(count):
    torch._check((rows := count[0].item()) >= 0)
    return torch.ones(rows, 4)


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (torch.bincount, [2**62, 1, 1]),
        (torch.bincount, [2**63 - 1, 1, 1]),
        (ones, [2**60, 0, 0]),
        (lambda counts: ones(counts).sum(), [2**62, 0, 0]),
        (lambda counts: ones(counts) @ ones(counts).T, [2**32, 0, 0]),
        (torch.repeat_interleave, [2**62] * 3),
        (torch.repeat_interleave, [2**63 - 1, 2**63 - 1, 4]),
    ],
)
def test_a_huge_count_is_refused(function, counts):
    module = check(function, torch.tensor([3, 1, 2]))
    with pytest.raises(KilnError):
        module(torch.tensor(counts))
    assert_matches(module, function, torch.tensor([2, 2, 5]))


def test_an_empty_input_with_a_huge_size_is_refused():
    module = build(lambda x: x.sum(0), torch.ones(3, 4), dynamic=({0: Dim.AUTO, 1: Dim.AUTO},))
    with pytest.raises(KilnError, match="would take over"):
        module(np.zeros((0, 2**60), np.float32))


def test_irees_own_tool_is_refused_bad_sizes_in_our_words(tmp_path):
    def function(x, y, z):
        return (x + y).sum(0) * (2 if z.size(0) % 3 else 1) + z.sum()

    rows, half = Dim("rows", min=2, max=8), Dim("half", max=50)
    axes = {0: rows}, {0: rows}, {0: 2 * half}
    program = build(
        function, torch.ones(4), torch.ones(4), torch.ones(4), dynamic=(*axes[:2], {0: Dim.AUTO})
    )
    program.save(tmp_path / "rule.vmfb")
    build(lambda *x: torch.cat(x), *torch.ones(3, 4).clone(), dynamic=axes).save(
        tmp_path / "even.vmfb"
    )

    def run(name, *sizes):
        command = [Path(sys.executable).with_name("iree-run-module"), f"--module={name}.vmfb"]
        command += ["--function=main", *(f"--input={size}xf32=1" for size in sizes)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == bool(done.stderr)
        return done.stdout + done.stderr

    assert "f32=37" in run("rule", 8, 8, 5)
    assert "axis 0 of input 'inputs_0' must be from 2 to 8 long" in run("rule", 9, 9, 4)
    assert "axis 0 of input 'inputs_1' must equal rows" in run("rule", 8, 2, 4)
    assert "needs inputs_2.shape[0] % 3 != 0 at test_extremes.py" in run("rule", 4, 4, 6)
    assert "axis 0 of input 'inputs_2' must equal" in run("even", 4, 4, 7)


@torch.library.custom_op("tests::brittle", mutates_args=())
def brittle(x: torch.Tensor) -> torch.Tensor:
    """As native code does that trusts its input."""
    if x[0] > 7:
        signal.raise_signal(signal.SIGSEGV)
    if x[0] < 7:
        time.sleep(1000)
    return x * 2


brittle.register_fake(torch.empty_like)


def test_no_drawn_input_crashes_or_hangs_the_compile(monkeypatch):
    monkeypatch.setattr("torchkiln.verify.reference._SPARE_SECONDS", 0.3)
    example, table = (torch.tensor([7.0, 5, 9]),), {brittle: lambda x: x + x}
    module = torchkiln.compile(Function(brittle), example, decompositions=table)
    assert module.info["verification"]["status"] == "verified"


def test_roi_align_with_its_boxes_as_an_input():
    model = Function(lambda *x: ops.roi_align(*x, 0.5, 3, 2, -1, False))
    info = torchkiln.compile(model, regions(5)).info
    assert (info["verification"]["calls"], info["samples"]) == (2, 1)


def count_down(n, x):
    return torch.while_loop(lambda n, _: n != 0, lambda n, x: (n - 1, x + 1), (n, x))[1]


ENDLESS = """
import sys, numpy as np, torchkiln
module = torchkiln.load(sys.argv[1])
print(module(3.0, [0.0, 0.0]), flush=True)
try:
    module(np.nan, [0.0, 0.0])
except KeyboardInterrupt:
    print(module(2.0, [0.0, 0.0]))
"""


def test_a_loop_that_may_never_end_compiles_and_can_be_stopped(tmp_path):
    module = torchkiln.compile(Function(count_down), (torch.tensor(5.0), torch.ones(2)))
    assert module.info["verification"]["status"] == "verified"
    module.save(file := tmp_path / "m.vmfb")
    with subprocess.Popen([sys.executable, "-c", ENDLESS, file], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"[3. 3.]\n"
        assert stopped(child, signal.SIGINT, after=0.3) == (0, b"[2. 2.]\n")
    np.savez(tmp_path / "x.npz", np.nan, np.zeros(2))
    command = [sys.executable, "-m", "torchkiln", "run", file, tmp_path / "x.npz"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert stopped(child, signal.SIGTERM, after=4) == (130, b"")
    command = [Path(sys.executable).with_name("iree-run-module"), f"--module={file}"]
    inputs = ["--function=main", "--input=f32=4", "--input=2xf32=1"]
    assert b"2xf32=5 5" in subprocess.run([*command, *inputs], capture_output=True).stdout


def stopped(child, number, after):
    time.sleep(after)
    child.send_signal(number)
    try:
        return child.wait(30), child.stdout.read()
    finally:
        child.kill()


def test_many_results_are_told_apart_without_comparing_each_pair(monkeypatch):
    monkeypatch.setattr(np, "may_share_memory", None)
    memory, given = np.zeros(5000), np.zeros(9)
    results = [*memory.reshape(500, 10), memory[15:25], given[2:]]
    own = buffers.with_own_memory(results, [given])
    assert [i for i, (x, y) in enumerate(zip(results, own)) if x is not y] == [500, 501]


@pytest.mark.parametrize("target", ["cpu", "metal"])
def test_arithmetic_on_sizes_has_64_bits(target):
    def function(x):
        whole = x[-(2**62) : sys.maxsize]
        return (
            whole + x.size(0) * 2**29,
            x.long() + x.size(0) ** 8,
            x.roll(10**15 + 2, 0) * x.numel(),
        )

    with metal.standing_in():
        module = check(function, torch.ones(3, 2), dynamic=({0: Dim.AUTO},), target=target)
        assert_matches(module, function, torch.rand(17, 2))


def test_a_slice_beyond_any_size_of_a_computed_axis_on_metal():
    """Its kernels hold sizes in 32 bits."""

    def function(x, index):
        computed = torch.cat([x, x.relu()]), torch.cat([x[::2], x]), F.pad(x, (0, 0, 1, 2))
        return [F.silu(y[-(2**62) : 2**62])[index] for y in computed]

    index = torch.tensor([1, -1])
    with metal.standing_in():
        dynamic = ({0: Dim.AUTO}, None)
        module = check(function, torch.randn(5, 2), index, dynamic=dynamic, target="metal")
        assert_matches(module, function, torch.randn(18, 2), index)


def test_gathers_and_reductions_that_irees_vectorizer_fails_on():
    def function(x):
        places = (F.conv2d(x, torch.ones(32, 8, 3, 3))[:, ::8] > 0).long()
        resized = F.interpolate(x, (3, 4), mode="bilinear", antialias=True)
        return places.gather(0, places), resized

    check(function, torch.randn(3, 8, 5, 6), portable=True)


@pytest.mark.parametrize("portable", [False, True])
def test_two_scatters_into_equal_tensors(portable):
    def function(x, index):
        bags = F.embedding_bag(index, x, index[:2].sort().values, mode="mean")
        # With a loop, IREE leaves the constant destinations in the call.
        return bags, scan(lambda total, row: (total + row, total * row), x[0] * 1, x)[1]

    check(function, torch.rand(3, 4), torch.tensor([0, 0, 1]), portable=portable)


def test_a_scan_of_single_numbers_under_torch_compile():
    def function(x):
        return scan(lambda total, row: (total + row, total * row), x[0] * 1, x)[1]

    x = torch.randn(32)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, backend="kiln")(x), function(x))


def test_a_guard_on_the_remainder_of_a_size_less_one():
    def function(x):
        rest = x.transpose(1, 0)[1:]
        return rest + 1 if rest.size(0) % 2 else rest - 1

    module = check(function, torch.randn(3, 7), dynamic=({0: Dim.AUTO, 1: Dim.AUTO},))
    assert_matches(module, function, torch.randn(2, 9))


def test_a_choice_between_index_vectors_on_metal():
    with metal.standing_in():
        scatter = lambda x: x.scatter_reduce(2, (x > 0).long(), x, "amax")  # noqa: E731
        check(scatter, torch.randn(3, 10, 4), target="metal")


def test_an_epilogue_that_magnifies_subnormal_numbers_keeps_them():
    weight = torch.randn(32, 32)

    def function(x, tiny, huge):
        terms = x * 1e-39 * 1e19 * 1e19, tiny * 1e19 * 1e19, tiny * huge, huge * 1e-39
        return [F.linear(x + i, weight) * 0.01 + term for i, term in enumerate(terms)]

    x = torch.rand(9, 32) + 1
    check(function, x, x * 1e-39, x * 1e38)


@pytest.mark.parametrize("portable", [False, True])
def test_no_work_moves_ahead_of_the_check_of_its_size(portable):
    def model(x, index):
        return x.sum() + index.bincount()

    module = check(model, x := torch.randn(40, 32), torch.tensor([1, 0, 1]), portable=portable)
    with pytest.raises(KilnError, match="would take over"):
        module(x, torch.tensor([1, 2**62 + 99, 0]))


@both_routes
def test_a_lookup_in_a_table_that_turns_out_empty(portable):
    def function(x, wide):
        narrow = x.bfloat16()
        padded = F.pad(wide[3:], (0, 0, 1, 1), value=2.0)
        return narrow.diagonal_scatter(narrow.diagonal(3) * 2, 3), padded

    dynamic = ({0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO})
    inputs = torch.randn(3, 7, 6), torch.randn(6, 1 << 18)
    module = check(function, *inputs, dynamic=dynamic, portable=portable)
    assert_matches(module, function, torch.randn(3, 3, 6), torch.randn(3, 1 << 18))


def test_checks_in_a_normalization_that_only_iree_finds_equal():
    def function(x):
        x.scatter_reduce(0, (x > 0).long(), x, "amax")  # Only its check of indices remains.
        return x[x > 0].softmax(0)

    check(function, torch.randn(2, 4, 5, 6), portable=True)


def test_slices_whose_sizes_need_more_than_32_bits_on_metal():
    def function(x):
        slices = x[x > 0][-(2**62) : 2**62], x[..., 2 :: 2**33], x.flatten()[2 :: 2**33], x[: 2**40]
        return [F.silu(y) for y in slices]

    with metal.standing_in():
        dynamic = ({0: Dim.AUTO, 1: Dim.AUTO},)
        module = check(function, torch.randn(5, 7), dynamic=dynamic, target="metal")
        assert_matches(module, function, torch.randn(9, 4))
