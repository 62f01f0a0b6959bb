"""The folder that goes to a real GPU, built small and run on the stand-in."""

import json
import os
import subprocess
import sys

import standin

from benchmarks import gpu_suite, scaling
from benchmarks.gpu_timed import timed_cases

SANITIZER = """#!/bin/sh
shift 2
exec "$@"
"""


def test_it_checks_times_and_writes_figures(tmp_path):
    folder, sanitizer = tmp_path / "suite", tmp_path / "compute-sanitizer"
    gpu_suite.main([str(folder), "renorm", "matmul", "matvec_int8", "--shrink=32", "--no-wheel"])
    sanitizer.write_text(SANITIZER)
    sanitizer.chmod(0o755)
    paths = {"LD_LIBRARY_PATH": str(standin.FOLDER), "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def run(*flags):
        command = [sys.executable, "run.py", "--seconds=0", "--peers", *flags]
        done = subprocess.run(command, cwd=folder, env=os.environ | paths, capture_output=True)
        return done.returncode, json.loads((folder / "figures.json").read_text())

    status, figures = run("eager")
    assert (status, figures["device"]) == (0, "CUDA stand-in")
    assert [x["passed"] for x in figures["checks"].values()] == [True, True]
    assert [x["passed"] for x in figures["sanitizer"].values()] == [True, True]
    matmul, matvec = figures["timings"]["matmul"], figures["timings"]["matvec_int8"]
    assert matmul["passed"]
    assert len(matmul["variants"]) == 4
    assert all(x["tflops"] > 0 < x["over_eager"] for x in matmul["variants"].values())
    assert matvec["variants"]["chosen"]["gb_per_second"] > 0

    (folder / "checked" / "renorm-f32.vmfb").write_bytes(b"damaged")
    status, figures = run("--minutes=0.4")
    assert status == 1
    assert "failure" in figures["checks"]["renorm-f32"]
    assert figures["timings"]["matmul"] == {"skipped": "out of time"}


def test_it_times_a_model_at_each_number_of_threads(tmp_path):
    gpu_suite._build_for_cpu("bert_base", timed_cases(32)["bert_base"], "host", tmp_path)
    figures = scaling.measure(tmp_path / "bert_base.vmfb", 32, seconds=0)
    assert list(figures) == [str(count) for count in scaling.thread_counts()]
    assert figures["1"]["speed_up"] == 1
    assert all(row["microseconds"] > 0 for row in figures.values())
