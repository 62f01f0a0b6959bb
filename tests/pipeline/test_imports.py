import sys
from types import SimpleNamespace

import torch
from support.helpers import build


def test_a_second_compile_searches_for_no_dialect_module(monkeypatch):
    model, x, sought = torch.nn.Linear(3, 4), torch.randn(2, 3), []
    build(model, x)
    finder = SimpleNamespace(find_spec=lambda name, *_: sought.append(name))
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    build(model, x)
    assert [name for name in sought if name.startswith("torch_mlir.dialects")] == []
