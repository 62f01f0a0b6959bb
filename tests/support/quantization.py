"""Models for `quantize`, and compiling them without the build in floats."""

import torch
import torch.nn.functional as F
from torch import nn

from support.drawn_cases import Case, Together
from support.helpers import randomized
from support.machines import source_of
from torchkiln.common.options import Options
from torchkiln.driver.calibration import calibrate
from torchkiln.driver.trace import trace
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.pipeline.progress import Progress
from torchkiln.verify.quantization.layers import verify_layers


def normed(inputs, outputs, window, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return randomized(nn.Sequential(conv, nn.BatchNorm2d(outputs)))


class Blocks(nn.Module):
    """A stem, a residual block, an inverted one, and a grouped convolution."""

    def __init__(self, width=32):
        super().__init__()
        self.stem = nn.Sequential(normed(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.residual = nn.Sequential(normed(width, width, 3), nn.ReLU(), normed(width, width, 3))
        wide = 3 * width
        grown = (normed(width, wide, 1), nn.ReLU6(), normed(wide, wide, 3, 1, wide), nn.SiLU())
        self.inverted = nn.Sequential(*grown, normed(wide, width, 1))
        self.grouped = normed(width, 38, 3, 2, 2)

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.residual(x)).relu()
        return self.grouped(x + self.inverted(x))


class Gated(nn.Module):
    def __init__(self, depth, width, columns):
        super().__init__()
        self.norm, self.down = nn.RMSNorm(depth), nn.Linear(width, columns)
        self.gate, self.up = nn.Linear(depth, width), nn.Linear(depth, width, bias=False)

    def forward(self, x):
        x = self.norm(x)
        return self.down(F.silu(self.gate(x)) * self.up(x)).flip(-1)


def gated_cases():
    """One row, a ragged few, and a dynamic many."""
    return [
        Case(Gated(64, 96, 70), (torch.randn(1, 1, 64),)),
        Case(Gated(288, 64, 65), (torch.randn(3, 288),)),
        Case(Gated(96, 160, 64), (torch.randn(2, 9, 96),), [(1,)], (torch.randn(2, 83, 96),)),
    ]


def image_cases():
    other = (torch.randn(1, 3, 21, 50),)
    return [Case(Blocks(), (torch.randn(2, 3, 45, 38),), [(0, 2, 3)], other)]


class Quantizable:
    """Several cases as one model, traced and calibrated once for any number of builds."""

    def __init__(self, cases, scheme, *, is_calibrated=False):
        self.model, self.scheme = Together(cases).eval().requires_grad_(False), scheme
        self.inputs = tuple(case.args for case in cases)
        self.others = tuple(case.other or case.args for case in cases)
        axes = [pair for case in cases for pair in zip(case.args, case.dynamic or ())]
        self.traced = trace({"main": source_of(self.model, self.inputs, axes)})
        self.statistics = None
        if is_calibrated:
            batches = [self.inputs, self.others]
            self.statistics = calibrate(self.traced, batches, Options(), Progress()).statistics

    def backend(self, **options):
        return IreeBackend(Options(quantize=self.scheme, **options), self.statistics)

    def build(self, **options):
        return self.backend(**options).build(self.traced)

    def check(self, **options):
        """Each layer tightly, and the whole loosely, at both sizes."""
        module = self.build(**options)
        assert verify_layers(module, self.traced, self.backend(**options)) >= len(self.inputs)
        for inputs in (self.inputs, self.others):
            for ours, theirs in zip(module(*inputs), self.model(*inputs)):
                limit = 0.2 if self.scheme == "int4-weights" else 0.05
                assert torch.dist(ours.float(), theirs.float()) < limit * theirs.float().norm()
        return module
