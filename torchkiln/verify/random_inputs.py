"""Random inputs like the example, at other sizes and with other values."""

from collections.abc import Iterator, Sequence

import numpy as np


def resized(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Repeats the example's own values, which are valid ones for the model."""
    if not array.size or not shape:
        return np.resize(array, shape)
    return array[np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape)))]


def redrawn(arrays: Sequence[np.ndarray], seed: int, scale: float = 1) -> list[np.ndarray]:
    """Draws new values, which the model may refuse. `scale` multiplies the floats."""
    random = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        return [
            np.asarray(_like(x, random, scale)).astype(x.dtype) if x.size else x for x in arrays
        ]


def _like(array: np.ndarray, random: np.random.Generator, scale: float) -> np.ndarray:
    if array.dtype.kind == "b":
        return random.random(array.shape) < 0.7
    if array.dtype.kind in "iu":
        low, high = int(array.min()), int(array.max())
        if low == high:  # Bytes are pixels or quantized values. Others may be indices or a mask.
            low, high = (0, 127) if array.itemsize == 1 else sorted((0, low or 1))
        return random.integers(low, high, array.shape, array.dtype, endpoint=True)
    values = array.astype(np.float64)
    usual = np.abs(values) < 1e30  # The rest mask something, and stay.
    mean, spread = (values[usual].mean(), values[usual].std()) if usual.any() else (0, 0)
    drawn = random.normal(mean, spread or abs(mean) or 1, array.shape) * scale
    if array.ndim == 2:
        # A column of whole numbers among others holds indices, as the first of `roi_align`'s does.
        is_whole = (values == values.round()).all(0)
        usual &= ~is_whole | is_whole.all()
    return np.where(usual, np.abs(drawn) if values.min() > 0 else drawn, values)


def varied(arrays: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
    """Draws each input far from the example in some way, to take another side of a branch."""
    random = np.random.default_rng(seed)

    def vary(array: np.ndarray) -> np.ndarray:
        sign, scale = random.choice([-1, 1]), random.choice([0, 0.01, 1, 1, 100])
        if array.dtype.kind == "b":
            return np.asarray(random.random(array.shape) < random.choice([0, 0.5, 1]))
        if array.dtype.kind in "iu":
            return random.choice([0, 1]) * array + random.choice([0, 0, 1, -1, 3, 20])
        return scale * (sign * np.abs(array) if random.random() < 0.7 else array)

    with np.errstate(all="ignore"):
        return [np.asarray(vary(x)).astype(x.dtype) for x in redrawn(arrays, seed)]


def unrelated(arrays: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Inputs that can be shipped, from the most telling to the likeliest to be valid.

    Of the example they show only whether it has negative numbers, and its order of magnitude.
    """
    random = np.random.default_rng(0)

    def alike(array: np.ndarray) -> np.ndarray:
        sizes = np.abs(array[np.abs(array.astype(np.float64)) < 1e30].astype(np.float64))
        if array.dtype.kind == "b" or not sizes.any():
            return random.random(array.shape) + (-0.5 if array.dtype.kind not in "biu" else 0.5)
        is_signed = array.min() < 0
        if array.dtype.kind in "iu":
            most = 2 ** min(int(np.log2(sizes.max())), 8 * array.itemsize - 2)
            return random.integers(-most * int(is_signed), most, array.shape, endpoint=True)
        drawn = random.standard_normal(array.shape) * 4.0 ** round(np.log2(sizes.mean()) / 2)
        return drawn if is_signed else np.abs(drawn)

    def small(array: np.ndarray) -> np.ndarray:
        return random.random(array.shape) * (2 if array.dtype.kind in "biu" else 1)

    def whole(array: np.ndarray) -> np.ndarray:
        return random.integers(1, 4, array.shape)

    for draw in (alike, alike, small, whole, np.ones_like, np.zeros_like):
        with np.errstate(all="ignore"):
            values = (np.asarray(draw(x)) for x in arrays)
            drawn = [
                np.asarray(y >= 1 if x.dtype.kind == "b" else y).astype(x.dtype)
                for x, y in zip(arrays, values)
            ]
        yield drawn
