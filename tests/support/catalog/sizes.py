"""Sizes that depend on values."""

import torch

from support.catalog import at_sizes


def grid(rows):
    """With 9 rows, nothing is positive."""
    x = (torch.randn(rows, 4) * 2).round()
    return -x.abs() if rows == 9 else x


def assigned(x):
    y = x.clone()
    y[x > 0] = x[x > 0].cumsum(0)
    y[x[:, 0] > 0, 1:] = 7
    return y


def by_item(x):
    n = (x[:, 0] > 0).sum()
    count = n.item()
    return x[:count] * 2, x[count:].sum(0), torch.arange(count), x.new_ones(count, 2)


def cases():
    models = {
        "nonzero": lambda x: (x.relu().nonzero(), *torch.where(x > 1)),
        "nonzero_static": lambda x: torch.nonzero_static(x > 0, size=7),
        "masks": lambda x: (x[x > 0].exp(), x[x[:, 0] > 0] @ x[:2].T, x.masked_select(x[0] > 0)),
        "assignment": assigned,
        "reduction": lambda x: x[x > 0].sum() + x[x > 0].size(0),
        "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
        "unique rows": lambda x: x[:, :2].sign().unique(dim=0, return_inverse=True),
        "unique runs": lambda x: x.sign().unique_consecutive(return_counts=True),
        "repeats": lambda x: x.repeat_interleave(x[:, 0].relu().long(), 0),
        "bincount": lambda x: x.abs().long().flatten().bincount(),
        "many pieces": lambda x: torch.cat([x[x[:, 0] > i / 9] for i in range(10)]).flatten() * 2,
        "narrow": lambda x: x.narrow(1, (x[0, 0] > 0).long() * 3 - 2, 2) * 2,
        "item": by_item,
    }
    return {name: at_sizes(model, grid, 6, 70, 9, 2) for name, model in models.items()}
