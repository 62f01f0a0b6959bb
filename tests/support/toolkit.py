"""NVIDIA's tools, from the packages that `make` installs. None of them needs a GPU."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

ARCHS = ("sm_80", "sm_90")


def installed(package, pattern):
    found = find_spec(package)
    for folder in found.submodule_search_locations if found else []:
        for path in Path(folder).glob(pattern):
            return path
    pytest.skip(f"it needs {pattern} of NVIDIA's packages, which exist only for Linux")


def run(tool, *arguments):
    command = [installed("nvidia", f"*/bin/{tool}"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def archs_for(file):
    target = re.search(r"^\.target (\w+)", file.read_text(), re.M)[1]
    return (target,) if target == "sm_90a" else (max(target, ARCHS[0]), ARCHS[1])


def assemble(file, arch):
    """Each kernel's bytes of local memory, which hold spilled registers, and its registers."""
    log = run("ptxas", "-v", f"-arch={arch}", file, "-o", file.with_suffix(".cubin"))
    assert "Performance Loss" not in log, log
    pattern = r"properties for (\w+)\n.* (\d+) bytes spill stores.*\n.* Used (\d+) registers"
    return {name: (int(spills), int(used)) for name, spills, used in re.findall(pattern, log)}


def assert_no_spills(file):
    for arch in archs_for(file):
        kernels = assemble(file, arch)
        assert kernels
        assert not {name: spills for name, (spills, _) in kernels.items() if spills}, (
            arch,
            kernels,
        )


def main_loop(file, kernel, arch):
    """The opcodes of the machine code's shortest loop that multiplies on tensor cores."""
    assemble(file, arch)
    listing = run("nvdisasm", "-c", file.with_suffix(".cubin"))
    text = listing.partition(f".text.{kernel}:")[2].partition(".section")[0]
    opcodes, labels, loops = [], {}, []
    for line in text.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.search(
            r"/\*[0-9a-f]+\*/\s+(?:@\S+ )?([A-Z0-9]+)(\.DEPBAR.*0x\d)?", line
        ):
            opcodes.append(instruction[1] + (instruction[2] or ""))
            if (target := re.search(r"BRA.*`\((\.L_x_\d+)\)", line)) and target[1] in labels:
                loops.append(opcodes[labels[target[1]] :])
    return min((loop for loop in loops if {"HMMA", "IMMA", "HGMMA"} & set(loop)), key=len)
