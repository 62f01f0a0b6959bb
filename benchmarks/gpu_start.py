"""The GPU suite's `run.py`. It unpacks the wheels beside it, for what is not installed."""

import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory(prefix="kiln-") as site:
        for name in ("iree", "msgspec"):
            for wheel in () if find_spec(name) else here.glob(f"{name}*.whl"):
                zipfile.ZipFile(wheel).extractall(site)
        sys.path.append(site)
        from benchmarks.gpu_run import main

        sys.exit(main(here))
