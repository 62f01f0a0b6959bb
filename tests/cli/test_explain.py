import json
import re

from torchkiln.cli import main

SCRIPT = """import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.conv(self.norm(self.conv(x)))
        y = self.norm(y) + y
        z = torch.cdist(y.double()[0, 0], y.double()[0, 1], 1), y[:, :0].sum(1)
        return z, y.lgamma().relu(), torch.rand_like(y)

def build():
    return Net().eval(), (torch.randn(1, 4, 5, 5),)
"""


def test_explain(tmp_path, capsys):
    (tmp_path / "model.py").write_text(SCRIPT)
    assert main(["explain", f"{tmp_path / 'model.py'}:build", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["rewrites"]["fold-batch-norm"] == 1
    assert {(x["op"], x["source"]) for x in report["unsupported"]} == {
        ("prims.lgamma", "model.py:12"),
        ("aten.rand_like", "model.py:12"),
    }
    assert sum(x["count"] for x in report["tuned_kernels"] if x["op"] == "matmul") == 2
    assert {"op": "map", "source": "model.py:11", "count": 1} in report["iree_kernels"]
    (chosen,) = {x["schedule"] for x in report["schedules"] if x["schedule"].startswith("matmul")}
    assert re.match(r"matmul\(tile=\d+x\d, block=25, k_block=\d+", chosen)

    assert main(["explain", f"{tmp_path / 'model.py'}:build"]) == 0
    said = capsys.readouterr().out
    assert chosen in said
    assert (
        "batch norm at model.py:10 not folded: the convolution's output has a second reader" in said
    )
    assert "distance at model.py:11 not given a tuned kernel: there is no kernel for f64" in said
