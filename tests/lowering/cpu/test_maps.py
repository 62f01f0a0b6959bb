import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.drawn_cases import Case, drawn
from support.helpers import build, slow
from support.machines import check_on, each_machine, kernels_of

shapes = st.lists(st.sampled_from([5, 1, 2, 3, 16, 37, 64]), min_size=1, max_size=4).filter(
    lambda shape: torch.Size(shape).numel() < 200_000
)


@drawn(shapes, st.data())
def test_any_reduction(shape, data):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))

    def reduce(x, y):
        centred = x - (x * y).mean(axes, keepdim=True)
        return centred, x.amax(axes), x.argmin(axes[0]), (x > 0).sum(axes)

    return Case(reduce, (torch.randn(shape), torch.randn(shape[-1])))


@drawn(
    shapes,
    st.data(),
    st.sampled_from([torch.float32, torch.bfloat16, torch.uint8, torch.bool, torch.int64]),
)
def test_any_chain_of_views(shape, data, dtype):
    order = data.draw(st.permutations(range(len(shape))))

    def rearrange(x):
        moved = x.permute(order)
        repeated = moved[None].expand(2, *moved.shape).transpose(0, -1)
        return (
            moved.flatten(),
            moved[..., ::2] * moved[..., :1],
            repeated.flatten()[1:],
            moved.flip(0),
        )

    return Case(rearrange, ((torch.rand(shape) * 4).floor().to(dtype),))


@each_machine
def test_lookups(machine):
    def look(x, index):
        padded = torch.nn.functional.pad(x, (3, -1, 1, 2), value=7.0)
        return (
            x[index],
            x[:, index],
            x.gather(1, index[None].abs()),
            padded,
            torch.cat([-x[:, 9:], x[:, :9]], 1),
        )

    other = torch.randn(6, 41), torch.tensor([0, -6])
    check_on(
        machine,
        look,
        torch.randn(20, 35),
        torch.tensor([3, -1, 19, 3]),
        dynamic=[(0, 1), (0,)],
        other=other,
    )


@each_machine
def test_scatters(machine):
    def write(x, index, rows):
        spread = index[:, None].expand_as(rows)
        return (
            x.index_add(0, index, rows),
            x.scatter_reduce(0, spread, rows, "amax"),
            x.index_copy(0, index[:2], rows[:2]),
        )

    check_on(machine, write, torch.randn(6, 300), torch.tensor([5, 0, 5, 2]), torch.randn(4, 300))


@pytest.mark.parametrize("shape", [(3_000_000,), (1_000_000, 3)])
def test_long_sums_keep_their_accuracy(shape):
    check_on("avx2", lambda x: x.sum(0), torch.rand(shape) + 1, tolerance=1e-6)


FUNCTIONS = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log log10 log1p"
    " log2 round sigmoid sin sinh sqrt tan tanh trunc"
)


@pytest.mark.parametrize("options", [{}, slow({"portable": True}), {"cpu": "x86-64"}], ids=str)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-6), (torch.float64, 2e-13)])
def test_elementary_functions_over_their_whole_range(options, dtype, error):
    def everything(x, y):
        unary = [getattr(torch, name)(x) for name in FUNCTIONS.split()]
        return [*unary, x.pow(y), x.pow(5.0), x.atan2(y), x.fmod(y)]

    wide, special = (
        torch.logspace(-12, 8, 500),
        torch.tensor([0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan]),
    )
    x = torch.cat(
        [wide, -wide, torch.linspace(-80, 80, 801), torch.linspace(-1, 1, 201), special.repeat(30)]
    )
    x, y = x.to(dtype), x[torch.randperm(len(x))].to(dtype)
    module = build(everything, x, y, **options)
    for ours, exact in zip(module(x, y), everything(x.double(), y.double()), strict=True):
        tiny = 1e3 * torch.finfo(dtype).tiny
        torch.testing.assert_close(ours, exact.to(dtype), rtol=error, atol=tiny, equal_nan=True)


@each_machine
def test_a_scatter_of_its_own_destination_reads_the_old_values(machine):
    def scatter(x, rows):
        y = x * 2
        return x.index_add(0, rows, x[:4]), y.index_add(0, rows, y[:4])

    check_on(machine, scatter, torch.randn(9, 30), torch.tensor([1, 1, 8, 1]))


@drawn(
    st.tuples(
        *[st.tuples(st.integers(1, 4), st.integers(1, 2), st.integers(0, 2), st.integers(1, 3))] * 2
    ),
    st.sampled_from([(2,), ()]),
    machines=["avx2"],
    rewrite="convert-col2im",
)
def test_any_fold(axes, batch):
    size, geometry = (9, 37), list(zip(*axes))
    patches = F.unfold(torch.randn(*batch, 3, *size), *geometry)
    return Case(lambda x: F.fold(x, size, *geometry), (torch.randn(patches.shape),))


def test_grid_sample_with_channels_in_the_lanes():
    def model(image, grid):
        ways = (("bilinear", "zeros"), ("nearest", "reflection"), ("bicubic", "border"))
        return [F.grid_sample(image, grid, *way, align_corners=False) for way in ways]

    image, grid = torch.randn(2, 19, 7, 9), torch.rand(2, 5, 6, 2) * 2.6 - 1.3
    assert "transpose" in kernels_of(check_on("avx2", model, image, grid))


def test_a_scatter_gathers_its_own_rows():
    """The second scatter overwrites the rows that it adds, so it must store them first."""

    def model(x, index):
        doubled = x * 2
        return F.embedding_bag(index, x), doubled.index_add_(0, index[0], doubled[index[1]])

    module = check_on("avx2", model, torch.randn(499, 70), torch.randint(499, (3, 6000)))
    assert not [x for x in kernels_of(module) if x == "embedding"]
