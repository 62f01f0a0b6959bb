"""Which axes of one shape a reshape turns into which axes of another."""

from torchkiln.ir.sizes import Shape, Size, divide_exactly
from torchkiln.ir.tensor import Tensor

Group = tuple[list[int], list[int]]


def axis_groups(old: Shape, new: Shape) -> list[Group] | None:
    """Pairs the runs of axes whose products are equal in two shapes.

    Axes of size 1 are left out.
    """
    olds, news = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups: list[Group] = []
    while olds and news:
        group = ([olds.pop(0)], [news.pop(0)])
        before: Size = old[group[0][0]]
        after: Size = new[group[1][0]]
        while before != after:
            old_is_short = _is_short(before, after)
            if not (olds if old_is_short else news):
                return None
            if old_is_short:
                group[0].append(olds.pop(0))
                before *= old[group[0][-1]]
            else:
                group[1].append(news.pop(0))
                after *= new[group[1][-1]]
        groups.append(group)
    return None if olds or news else groups


def _is_short(size: Size, other: Size) -> bool:
    if isinstance(size, int) and isinstance(other, int):
        return size < other
    return divide_exactly(other, size) is not None


def carried(tensor: Tensor, old: Shape, new: Shape, groups: list[Group]) -> Shape | None:
    """Returns the shape in which a tensor that broadcasts to `old` broadcasts alike to `new`."""
    ranked = (1,) * (len(old) - tensor.rank) + tensor.shape
    sizes: list[Size] = [1] * len(new)
    for olds, news in groups:
        spanned = {ranked[axis] != 1 for axis in olds}
        if len(spanned) > 1:
            return None
        for axis in news if True in spanned else ():
            sizes[axis] = new[axis]
    return tuple(sizes)
