"""Build a folder that checks and times modules on a GPU, with no network and no compiler."""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import torchkiln
from benchmarks.gpu_cases import WITH_STATE
from benchmarks.gpu_checked import GENERATION, build_checked, build_generation
from benchmarks.gpu_seeded import hollow
from benchmarks.gpu_timed import Apply, Timed, timed_cases
from torchkiln.common.errors import UnavailableError
from torchkiln.common.options import Options
from torchkiln.common.schedules import Candidate
from torchkiln.driver.compile import compile_sources
from torchkiln.frontend.sources.source import Source
from torchkiln.tuning.store import StoredPicker

_MOST_MEGABYTES = 60
_OTHER_SCHEDULES = 3


def _save(source: Source, options: Options, file: Path) -> None:
    compile_sources({"main": source}, options).save(file)
    print(file.stem, flush=True)


def _others(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns the best guess of each other family, and then the next guesses."""
    default, *rest = candidates
    alike = [x for x in rest if x.takes_in_producer == default.takes_in_producer]
    firsts = {x.family: x for x in reversed(rest) if x.family != default.family}
    return list(dict.fromkeys([*firsts.values(), *alike]))[:_OTHER_SCHEDULES]


def _build_timed(name: str, case: Timed, options: Options, folder: Path) -> dict[str, Any]:
    """Builds a case, and a single kernel under other schedules too."""
    dtype = torch.int64 if case.takes_ids else case.dtype
    source = Source(case.make(), tuple(torch.zeros(shape, dtype=dtype) for shape in case.shapes))
    weights = f"{name}.safetensors" if case.is_seeded else None
    options = replace(
        options, samples=False, weights=weights, quantize=case.quantize, precision=case.precision
    )
    listed: list[tuple[str, Sequence[Candidate]]] = []

    def listing(op: str, candidates: Sequence[Candidate]) -> Candidate:
        listed.append((op, candidates))
        return candidates[0]

    _save(source, replace(options, picker=listing), folder / f"{name}-chosen.vmfb")
    op, candidates = listed[0]  # Layers get their kernels before maps do.
    variants = {"chosen": str(candidates[0])}
    # Seeded weights are packed for one schedule, which only a CPU's packing depends on.
    is_varied = (case.flops or case.bytes) and not (weights and options.target == "cpu")
    for number, other in enumerate(_others(candidates) if is_varied else (), 1):
        variants[str(number)] = str(other)
        picker = StoredPicker({op: str(other)})
        _save(source, replace(options, picker=picker), folder / f"{name}-{number}.vmfb")
    if weights:
        hollow(folder / weights)
    return {
        "variants": variants,
        "flops": case.flops,
        "bytes": case.bytes,
        "precision": case.precision,
    }


def _build_for_cpu(name: str, case: Timed, level: str, folder: Path) -> None:
    """In f32, to time at each number of threads."""
    dtype, weights = torch.int64 if case.takes_ids else torch.float32, f"{name}.safetensors"
    source = Source(case.make().float(), tuple(torch.zeros(x, dtype=dtype) for x in case.shapes))
    options = Options(cpu=level, verify=False, samples=False, weights=weights)
    _save(source, options, folder / f"{name}.vmfb")
    hollow(folder / weights)


def _add_runner(folder: Path) -> None:
    here, package = Path(__file__).parent, Path(torchkiln.__file__).parent
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, folder / package.name, ignore=no_caches, dirs_exist_ok=True)
    (folder / here.name).mkdir(exist_ok=True)
    for name in (
        "__init__",
        "gpu_checks",
        "gpu_mlx",
        "gpu_run",
        "gpu_seeded",
        "gpu_timed",
        "gpu_timing",
        "scaling",
    ):
        shutil.copy(here / f"{name}.py", folder / here.name)
    shutil.copy(here / "gpu_start.py", folder / "run.py")
    shutil.copy(here.parent / "requirements-runtime.txt", folder)


def _add_wheels(folder: Path) -> None:
    wanted = ["--python-version=3.12", "--only-binary=:all:"]
    wanted += [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (28, 17)]
    packages = [f"{name}=={version(name)}" for name in ("iree-base-runtime", "msgspec")]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    subprocess.run([*download, *wanted, "--dest", str(folder), *packages], check=True)


def _runs_here(file: Path) -> bool:
    try:
        torchkiln.load(file)(torch.zeros(4))
    except UnavailableError as error:
        print(f"It cannot run here: {error}")
        return False
    return True


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_suite", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "cases", nargs="*", help=", ".join([*WITH_STATE, GENERATION, *timed_cases()])
    )
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--arch")
    parser.add_argument("--cpu", default="host", help="the level of the modules for its CPU")
    parser.add_argument("--shrink", type=int, default=1, help="divide the timed sizes, for a trial")
    parser.add_argument("--no-wheel", action="store_true", help="leave IREE's runtime out")
    parser.add_argument("--run", action="store_true", help="run it too, if the device is here")
    given = parser.parse_intermixed_args(arguments)
    folder, timed = given.folder, timed_cases(given.shrink)
    timed = {name: x for name, x in timed.items() if given.target == "cuda" or not x.precision}
    if unknown := set(given.cases) - {*WITH_STATE, GENERATION, *timed}:
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    level = given.cpu if given.target == "cpu" else "host"
    options = Options(given.target, level, given.arch, verify=False)
    for part in ("checked", GENERATION, "timed", "cpu"):
        shutil.rmtree(folder / part, ignore_errors=True)
        (folder / part).mkdir(parents=True)
    names = given.cases or [*WITH_STATE, GENERATION, *timed]
    for name in (name for name in WITH_STATE if name in names):
        build_checked(name, options, folder / "checked")
    if GENERATION in names:
        build_generation(options, folder / GENERATION)
    nothing = Source(Apply(lambda x: x + 1), (torch.zeros(4),))
    _save(nothing, options, folder / "timed" / "nothing.vmfb")
    built = {x: _build_timed(x, timed[x], options, folder / "timed") for x in timed if x in names}
    for name in (name for name in built if not (timed[name].flops or timed[name].bytes)):
        _build_for_cpu(name, timed[name], given.cpu, folder / "cpu")
    (folder / "suite.json").write_text(
        json.dumps({"shrink": given.shrink, "arch": given.arch, "timed": built})
    )
    _add_runner(folder)
    if given.target == "cuda" and not given.no_wheel:
        _add_wheels(folder)
    size = sum(file.stat().st_size for file in folder.rglob("*")) / 1e6
    print(f"Wrote {folder}: {size:.1f} MB.")
    if size > _MOST_MEGABYTES:
        sys.exit(f"That is over the limit of {_MOST_MEGABYTES} MB.")
    if given.run and _runs_here(folder / "timed" / "nothing.vmfb"):
        sys.exit(subprocess.run([sys.executable, "run.py"], cwd=folder).returncode)
    print("On the machine with the GPU, run `python3 run.py` in it.")


if __name__ == "__main__":
    main()
