"""PyTorch's control flow while exporting, and otherwise plain Python, which compiles nothing."""

import torch
from torch import _higher_order_ops as traced


def cond(predicate, first, second, operands):
    if torch.compiler.is_exporting():
        return torch.cond(predicate, first, second, operands)
    return (first if predicate else second)(*operands)


def while_loop(test, body, carried):
    if torch.compiler.is_exporting():
        return traced.while_loop(test, body, carried)
    while test(*carried):
        carried = body(*carried)
    return carried


def scan(step, carried, rows):
    if torch.compiler.is_exporting():
        return traced.scan(step, carried, rows)
    outputs = []
    for row in rows:
        carried, output = step(carried, row)
        outputs.append(output)
    return carried, torch.stack(outputs)
