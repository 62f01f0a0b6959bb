import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.helpers import assert_matches, build
from torch.export import Dim

import torchkiln

IDS, MASK = np.arange(6).reshape(2, 3), np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((IDS,), {}, "input 'mask' is missing"),
        ((IDS, MASK, MASK), {}, "got 3 arguments"),
        ((IDS,), {"masc": MASK}, "Did you mean 'mask'"),
        ((IDS, MASK), {"ids": IDS}, "given twice"),
        ((IDS[0], MASK), {}, "input 'ids' has shape 3; expected s0xs1:i64"),
        ((IDS, MASK[:, :2]), {}, "axis 1 of input 'mask' has size 2; expected 3"),
        (
            (np.zeros((2, 17), int), np.ones((2, 17))),
            {},
            "axis 1 of input 'ids' has size 17; expected from 1 to 16",
        ),
        ((IDS[:0], MASK[:0]), {}, "has size 0; expected from 1 to 8"),
        ((IDS + 0.5, MASK), {}, "input 'ids' is f64; expected i64"),
        ((IDS, IDS), {}, "input 'mask' is i64; expected f32"),
        ((IDS.astype(np.uint64) - 1, MASK), {}, "does not fit in i64"),
        ((IDS, np.full((2, 3), 1e300)), {}, "does not fit in f32"),
        (([[1, 2], [3]], MASK), {}, "not an array"),
        ((IDS, "ones"), {}, "input 'mask' is a str"),
        ((IDS + 10**8, MASK), {}, "embedding at conftest.py:.* must be from 0 to 49"),
        ((IDS - 3, MASK), {}, "out of range"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_is_served(module, args, kwargs, message):
    expected = module(IDS, MASK)
    with pytest.raises(torchkiln.KilnError, match=message):
        module(*args, **kwargs)
    assert np.array_equal(module(IDS, MASK), expected)


def test_harmless_differences_are_accepted(module):
    frozen, unaligned = MASK.copy(), np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3)
    frozen.flags.writeable, unaligned[:] = False, 1
    masks = [
        MASK.tolist(),
        [[1] * 3] * 2,
        np.ones((2, 3)),
        MASK.astype(">f4"),
        np.ones((3, 2), "f").T,
        frozen,
        unaligned,
    ]
    for mask in masks:
        for ids in (IDS.tolist(), IDS.astype(np.int32), IDS.astype(">u2")):
            assert np.array_equal(module(ids, mask), module(IDS, MASK))


small = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=18)
junk = st.one_of(
    st.none(),
    st.text(),
    st.floats(),
    st.dictionaries(st.text(), st.integers()),
    st.lists(st.integers()),
)
anything = st.one_of(arrays.arrays(arrays.scalar_dtypes(), small), junk)
near_misses = arrays.array_shapes(min_dims=2, max_dims=2, max_side=18).flatmap(
    lambda shape: st.tuples(
        arrays.arrays(
            np.int64, shape, elements=st.integers(-1, 50) | st.integers(-(2**63), 2**63 - 1)
        ),
        arrays.arrays(
            np.float32, st.sampled_from([shape, shape[::-1]]), elements=st.floats(0, 1, width=32)
        ),
    )
)


def is_valid(ids, mask):
    if not all(isinstance(x, np.ndarray) and x.ndim == 2 for x in (ids, mask)):
        return False
    fits = ids.shape == mask.shape and 1 <= len(ids) <= 8 and 1 <= ids.shape[1] <= 16
    return (
        fits
        and ids.dtype.kind in "iu"
        and mask.dtype.kind == "f"
        and ids.min() >= 0
        and ids.max() < 50
    )


@settings(max_examples=500)
@given(st.tuples(anything, anything) | near_misses)
def test_no_bad_request_gets_an_answer(module, request_):
    if is_valid(*request_):
        assert module(*request_).shape == (len(request_[0]), 512)
    else:
        with pytest.raises(torchkiln.KilnError):
            module(*request_)


INDEXINGS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "subscript": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_put": lambda x, i: x.index_put([i], x[0]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "computed": lambda x, i: x[i * 2 - 1],
    "division": lambda x, i: 7 // i,
}


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("name", INDEXINGS)
def test_we_raise_exactly_where_eager_does(name, portable):
    function, x = INDEXINGS[name], torch.randn(5, 3)
    module = build(
        function, x, torch.tensor([1]), dynamic=({0: Dim("rows", min=1)}, None), portable=portable
    )
    for index in map(torch.tensor, ([0], [4], [5], [-1], [-5], [-6], [10**8], [-(2**61)])):
        try:
            function(x, index)
        except (IndexError, RuntimeError):
            with pytest.raises(torchkiln.KilnError):
                module(x, index)
        else:
            assert_matches(module, function, x, index)


def test_sizes_too_small_for_the_model_are_refused():
    model = torch.nn.Conv1d(1, 1, 5)
    convolve = build(model, torch.ones(1, 1, 9), dynamic=({2: Dim.DYNAMIC},))
    last = build(lambda x: x[-1] * 2, torch.ones(3, 4), dynamic=({0: Dim.DYNAMIC},))
    for module, shape, size in ((convolve, (1, 1, 4), 4), (last, (0, 4), 0)):
        with pytest.raises(torchkiln.KilnError, match=rf"(has size|\] is) {size}\b"):
            module(torch.ones(shape))


@pytest.mark.parametrize("threads", [1, 2])
def test_an_impossible_allocation_is_an_error(threads, tmp_path):
    def outer(x):
        return (x[:, None, None] * x[:, None] * x).flip(0)

    build(outer, torch.ones(4), dynamic=({0: Dim("n")},)).save(tmp_path / "m.vmfb")
    module = torchkiln.load(tmp_path / "m.vmfb", threads)
    with pytest.raises(torchkiln.KilnError, match="memory"):
        module(np.ones(100_000, np.float32))
    assert module(np.ones(200, np.float32)).sum() == 200**3
