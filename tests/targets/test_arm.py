"""The real aarch64 code, under QEMU."""

import pytest
import torch
from arm import LEVELS, needs_qemu, run_on_arm
from quantizing import Quantizable, gated_cases, image_cases
from torch.utils import _pytree as pytree

from torchkiln.common import cpus

pytestmark = needs_qemu


@pytest.mark.drawn
@pytest.mark.parametrize(
    ("cases", "scheme"),
    [(gated_cases, "int8"), (gated_cases, "int4-weights"), (image_cases, "int8")],
)
def test_each_level_gives_the_portable_lowerings_integers(cases, scheme):
    model = Quantizable(cases(), scheme, is_calibrated=cases is image_cases)
    # Without a dot product, fewer layers are in int8.
    twins = [model.build(portable=True, machine=cpus.LEVELS[x].machine) for x in LEVELS[:2]]
    for level, twin in zip(LEVELS, [*twins, twins[1]]):
        module = model.build(cpu=level)
        for inputs in (model.inputs, model.others):
            found = run_on_arm(module, *pytree.tree_leaves(inputs))
            for ours, theirs in zip(found, twin(*inputs), strict=True):
                # A rare value rounds the other way.
                assert torch.dist(ours, theirs) < 1e-3 * theirs.norm()
