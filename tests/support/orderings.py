"""Scans and sorts, and values for them."""

import torch

from support.machines import check_on

DTYPES = [torch.float32, torch.int64, torch.float64, torch.float16, torch.int32, torch.uint8]
SCANS = {
    "cumsum": lambda x, axis: x.cumsum(axis),
    "cumprod": lambda x, axis: (1 + x / 9999 if x.dtype.itemsize > 2 else x.sign()).cumprod(axis),
    "cummax": lambda x, axis: x.cummax(axis),
    "cummin": lambda x, axis: x.cummin(axis),
    "logcumsumexp": lambda x, axis: x.float().logcumsumexp(axis),
}
ORDERS = {
    "sort": lambda x, axis: x.sort(stable=True, dim=axis),
    "descending": lambda x, axis: x.sort(stable=True, dim=axis, descending=True),
    # Which of several equals these name is not defined.
    "topk": lambda x, axis: x.gather(axis, x.topk(2, axis).indices),
    "smallest": lambda x, axis: x.topk(2, axis, largest=False).values,
    "kthvalue": lambda x, axis: x.kthvalue(2, axis).values,
    "median": lambda x, axis: x.median(axis).values,
    "nanmedian": lambda x, axis: x.nanmedian(axis).values,
}


def values(length, axis, dtype, has_specials):
    """With many ties."""
    x = (torch.randn(3, length) * 20).round()
    x = x.abs() if dtype is torch.uint8 else x
    if has_specials and dtype.is_floating_point:
        x[1, length // 2], x[1, -1], x[2, 1], x[2, -1] = (
            torch.nan,
            -torch.nan,
            -torch.inf,
            torch.inf,
        )
    return x.to(dtype).movedim(1, axis).contiguous()


def check_each_kind(**options):
    def model(x):
        scans = [scan(x, 1) for scan in SCANS.values()]
        return scans, torch.searchsorted(x[0, :99].sort().values, x), x[:, :200].median(1).values

    x, other = (values(length, 1, torch.float32, True) for length in (300, 2100))
    check_on("host", model, x, dynamic=[(1,)], other=(other,), **options)
