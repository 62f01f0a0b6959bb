"""Running TOSA text on Arm's reference model, from the `tosa-tools` package."""

import json
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch


def run_reference_model(text, inputs, output_count):
    package = find_spec("tosa_tools")
    if package is None:
        pytest.skip("it needs tosa-tools, which has no wheel for some platforms")
    tools = Path(next(iter(package.submodule_search_locations))) / "bin"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(tool, *arguments):
            done = subprocess.run(
                [tools / tool, *arguments], cwd=folder, capture_output=True, text=True
            )
            assert done.returncode == 0, (done.stdout + done.stderr)[:2000]

        (folder / "model.mlir").write_text(text)
        run("tosa-translate", "--serialize", "model.mlir", "-o", "model.tosa")
        for number, tensor in enumerate(inputs):
            held = {torch.int64: tensor.int, torch.uint8: lambda x=tensor: x.view(torch.int8)}
            np.save(folder / f"input{number}.npy", held.get(tensor.dtype, tensor.detach)().numpy())
        description = {
            "tosa_file": "model.tosa",
            "ifm_name": [f"TosaInput_{i}" for i in range(len(inputs))],
            "ifm_file": [f"input{i}.npy" for i in range(len(inputs))],
            "ofm_name": [f"TosaOutput_{i}" for i in range(output_count)],
            "ofm_file": [f"output{i}.npy" for i in range(output_count)],
        }
        (folder / "test.json").write_text(json.dumps(description))
        run("tosa_reference_model", "--test_desc", "test.json", "--tosa_level", "NONE")
        return [torch.from_numpy(np.load(folder / file)) for file in description["ofm_file"]]
