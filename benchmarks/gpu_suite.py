"""Build a folder of modules that `run.py` in it checks and times on a GPU."""

import argparse
import shutil
from pathlib import Path

import torchkiln
from benchmarks.gpu_cases import CASES, DTYPES, dynamic_shapes


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_suite", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--arch")
    parser.add_argument("--cpu", default="host")
    options = parser.parse_args()
    folder, here = options.folder, Path(__file__).parent
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.cases or CASES:
        # Between them, the two forms cover both dtypes and both kinds of size.
        for dtype, dynamic in (("f32", False), ("f16", True)):
            model, inputs = CASES[name].make(DTYPES[dtype])
            shapes = dynamic_shapes(CASES[name], model, inputs) if dynamic else None
            module = torchkiln.compile(
                model, inputs, None, shapes, options.target, arch=options.arch, cpu=options.cpu
            )
            module.save(folder / f"{name}-{dtype}.vmfb")
            print(f"{name}-{dtype}: {module.info['verification']['status']}", flush=True)
    shutil.copy(here / "gpu_cases.py", folder)
    shutil.copy(here / "gpu_run.py", folder / "run.py")
    package = Path(torchkiln.__file__).parent
    shutil.copytree(
        package,
        folder / package.name,
        ignore=shutil.ignore_patterns("__pycache__"),
        dirs_exist_ok=True,
    )
    shutil.copy(here.parent / "requirements-runtime.txt", folder)
    size = sum(file.stat().st_size for file in folder.rglob("*")) / 1e6
    print(
        f"Wrote {folder}: {size:.1f} MB. There, run `pip install -r requirements-runtime.txt && "
        "python run.py`."
    )


if __name__ == "__main__":
    main()
