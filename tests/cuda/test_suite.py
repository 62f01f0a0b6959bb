"""The folder that goes to a real GPU, built small and run on the stand-in."""

import json
import os
import subprocess
import sys

import pytest
from support import standin

from benchmarks import gpu_suite, scaling
from benchmarks.gpu_timed import timed_cases

SANITIZER = """#!/bin/sh
shift 2
exec "$@"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, tools = tmp_path_factory.mktemp("suite"), tmp_path_factory.mktemp("tools")
    cases = ["renorm", "state", "matvec", "generation", "matmul", "matvec_int8"]
    gpu_suite.main([str(folder), *cases, "--shrink=32", "--no-wheel"])
    (tools / "compute-sanitizer").write_text(SANITIZER)
    (tools / "compute-sanitizer").chmod(0o755)
    paths = {"LD_LIBRARY_PATH": str(standin.FOLDER), "PATH": f"{tools}:{os.environ['PATH']}"}

    def step(*flags, **environment):
        command = [
            sys.executable,
            "run.py",
            "--seconds=0",
            "--patience=9",
            "--tune=0",
            "--peers",
            *flags,
        ]
        return subprocess.run(
            command, cwd=folder, env=os.environ | paths | environment, capture_output=True
        )

    def run(*flags, **environment):
        status = step(*flags, **environment).returncode
        return status, json.loads((folder / "figures.json").read_text())

    run.folder, run.step = folder, step
    return run


def test_it_checks_times_and_writes_figures(run):
    status, figures = run("eager")
    assert (status, figures["call"]["nothing"]["device"]) == (0, "CUDA stand-in")
    assert {"matvec-int4", "state-f16", "renorm-f32"} <= figures["checks"].keys()
    for outcome in (*figures["checks"].values(), figures["generation"]["llama-f32"]):
        assert outcome["passed"]
        assert outcome["replayed_calls"] > 0
    assert figures["generation"]["llama-int4"]["passed"]
    assert figures["torch tensors"]["state-f32"]["passed"]
    assert [x["passed"] for x in figures["sanitizer"].values()] == [True, True]
    matmul, matvec = figures["timings"]["matmul"], figures["timings"]["matvec_int8"]
    assert matmul["passed"]
    assert len({x["schedule"] for x in matmul["variants"].values()}) == 4
    assert matmul["best"] in matmul["variants"]
    assert all(x["tflops"] > 0 < x["over_eager"] for x in matmul["variants"].values())
    assert matvec["variants"]["chosen"]["gb_per_second"] > 0

    done = run.step("--tune=1", "--step", "tuning", "matmul")
    assert json.loads(done.stdout)["gain"] > 0

    # A graph launch that does nothing is seen by every step that replays, unless replay is off.
    status, figures = run(STANDIN_SKIP="cuGraphLaunch")
    replaying = [*figures["checks"].values(), *figures["timings"].values()]
    assert status == 1
    assert not any(x.get("passed") for x in (*replaying, figures["generation"]["llama-f32"]))
    assert run(STANDIN_SKIP="cuGraphLaunch", KILN_CUDA_GRAPHS="0")[0] == 0

    status, figures = run("--patience=0.001", "--minutes=0.3")
    assert (status, figures["checks"]["renorm-f32"]) == (1, {"failure": "it took over 0.015 s"})
    assert figures["timings"]["matmul"] == {"skipped": "out of time"}
    (run.folder / "checked" / "matvec-f16.vmfb").write_bytes(b"damaged")
    status, figures = run("--minutes=0.3")
    assert status == 1
    assert "not a torchkiln module" in figures["checks"]["matvec-f16"]["failure"]


def test_it_times_a_model_at_each_number_of_threads(tmp_path):
    gpu_suite._build_for_cpu("bert_base", timed_cases(32)["bert_base"], "host", tmp_path)
    figures = scaling.measure(tmp_path / "bert_base.vmfb", 32, seconds=0)
    assert list(figures) == [str(count) for count in scaling.thread_counts()]
    assert figures["1"]["speed_up"] == 1
    assert all(row["microseconds"] > 0 for row in figures.values())
