"""What this machine can do at best. It needs a C compiler."""

import subprocess
import tempfile
from pathlib import Path


def measure(threads: int) -> tuple[float, float]:
    """GFLOP/s of independent f32 FMAs, and GB/s of reading 512 MiB: each the best of nine."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-O2", "-march=native", "-pthread", source, "-o", program], check=True
        )
        flops, bandwidth = subprocess.check_output([program, str(threads)]).split()
    return float(flops), float(bandwidth)


def read_bandwidth(threads: int) -> float:
    return measure(threads)[1]


if __name__ == "__main__":
    print("Two threads: {:.0f} GFLOP/s, {:.1f} GB/s".format(*measure(2)))
