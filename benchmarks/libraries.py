"""Time each model's library beside its .vmfb, and its opening beside ONNX Runtime's."""

import argparse
import ctypes
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import workers
from benchmarks.engines import ENGINES, Job

_ENGINES = ["kiln", "kiln-library", "onnxruntime"]
_OPENINGS = 3


def _open_library(job: Job) -> float:
    """Loads and opens it as a C program would, and returns the seconds that took."""
    with tempfile.NamedTemporaryFile(suffix=".so") as copy:  # The loader has not seen this one.
        copy.write((job.folder / "kiln.so").read_bytes())
        copy.flush()
        handle, start = ctypes.c_void_p(), time.perf_counter()
        library = ctypes.CDLL(copy.name)
        assert not library.kiln_open(ctypes.byref(handle), job.threads)
        seconds = time.perf_counter() - start
        library.kiln_close(handle)
        return seconds


def _open_onnxruntime(job: Job) -> float:
    start = time.perf_counter()
    ENGINES["onnxruntime"].load(job, job.folder / "model.onnx")
    return time.perf_counter() - start


def _gain(job: Job, seconds: float) -> float:
    """Returns the .vmfb's time over the library's. They take short turns, so noise hits both."""
    engines = (ENGINES[name] for name in _ENGINES[:2])
    modules = [x.load(job, job.folder / str(x.file)) for x in engines]
    inputs, ratios = job.inputs, list[float]()
    for module in modules:
        workers.call_times(module, inputs, 0.6)
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        turns = (workers.call_times(module, inputs, 0.03, warm_up=0.005) for module in modules)
        plain, library = map(statistics.median, turns)
        ratios.append(plain / library)
    return statistics.median(ratios)


def main() -> None:
    from benchmarks.workloads import GROUPS

    parser = argparse.ArgumentParser("python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["models", "untuned"])
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--keep", type=Path, help="a folder in which built files are kept")
    options = parser.parse_args()
    for name in (x for word in options.workloads for x in GROUPS.get(word, [word])):
        with tempfile.TemporaryDirectory(prefix="kiln-bench-") as temporary:
            job = Job(name, 1, 2, (options.keep or Path(temporary)) / f"{name}-1")
            job.folder.mkdir(parents=True, exist_ok=True)
            if not all((job.folder / str(ENGINES[x].file)).exists() for x in _ENGINES):
                workers.build(job, _ENGINES)
            ours, theirs = (
                1e3 * statistics.median(opening(job) for _ in range(_OPENINGS))
                for opening in (_open_library, _open_onnxruntime)
            )
            gain = _gain(job, options.seconds)
        print(
            f"{name:20}{gain:5.2f}× the .vmfb. Opens in {ours:.1f} ms, ONNX Runtime in {theirs:.1f}"
        )


if __name__ == "__main__":
    main()
