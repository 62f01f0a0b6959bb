"""The GPU suite's `run.py`. Where IREE's runtime is not installed, it unpacks the one beside it."""

import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory(prefix="kiln-") as site:
        for wheel in () if find_spec("iree") else here.glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(site)
        sys.path.append(site)
        from benchmarks.gpu_run import main

        sys.exit(main(here))
