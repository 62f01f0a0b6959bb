"""Random models, as Python source: one statement a line, each making a new value."""

import itertools
import linecache
import math
import random
import re
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from fuzz.control import cond, scan, while_loop
from support.catalog.detection import ops
from support.helpers import Function
from torch.export import Dim

from torchkiln.frontend.sources.source import Source

# `a` and `b` are earlier values, `i` and `j` axes of `a`, and `k` a small number.
STATEMENTS = {
    "views": [
        "{a}.transpose({i}, {j})",
        "{a}.movedim({i}, 0).flatten(1)",
        "{a}.flatten({i})",
        "{a}.unsqueeze({i}).expand(*{a}.shape[:{i}], {k}, *{a}.shape[{i}:])",
        "{a}.narrow({i}, 1, {a}.size({i}) - 1)",
        "{a}[..., ::{k}]",
        "{a}[-{k}:]",
        "{a}.select({i}, -1)",
        "{a}.unflatten(-1, (2, -1))",
        "{a}.flip({i})",
        "{a}.roll({k}, {i})",
        "{a}.chunk(2, -1)[1]",
        "{a}.squeeze({i})",
        "{a}.repeat_interleave({k}, {i})",
        "torch.cat([{a}, {b}], {i})",
        "torch.cat([{a}, {a} * 2, {a}, {a}, {a}], {i})",
        "torch.stack([{a}, {b}], {i})",
        "F.pad({a}, (1, {k}), value=1)",
        "F.pixel_shuffle({a}, 2)",
        "{a}.tril()",
    ],
    "arithmetic": [
        "{a} + {b}",
        "{a} * {b}",
        "{a} - {k}",
        "{a} * {a}.size({i})",
        "{a} / ({b}.abs() + 1)",
        "torch.maximum({a}, {b})",
        "torch.where({a} > 0, {a}, {b})",
        "{a}.masked_fill({b} < 0, {k})",
        "{a} >= {b}",
        "{a}.relu()",
        "{a}.tanh()",
        "F.silu({a})",
        "F.gelu({a})",
        "{a}.clamp(-1, {k})",
        "{a} + torch.arange({a}.size(-1))",
        "{a} * weight({a}.size(-1)).to({a}.dtype)",
    ],
    # What is made from these alone is computed when the module starts.
    "constants": [
        "torch.full_like({a}, {k})",
        "torch.arange({a}.numel()).view({a}.shape).sin()",
        "weight({a}.size(-1)).expand({a}.shape) * 1",
    ],
    "dtypes": [
        "{a}.half()",
        "{a}.bfloat16()",
        "{a}.float()",
        "{a}.double()",
        "({a} > 0).to(torch.uint8) * 200",
        "{a}.nan_to_num().clamp(-9, 9).int()",
    ],
    "reductions": [
        "{a}.sum({i})",
        "{a}.mean({i}, keepdim=True)",
        "{a}.amax(({i}, -1), keepdim=True)",
        "{a}.argmin({i})",
        "{a}.var({i}, correction=0)",
        "{a}.cumsum({i})",
        "{a}.cummax({i}).values",
        "{a}.sort({i}).values",
        "({a} > 0).any({i})",
        "{a}.softmax({i})",
        "F.layer_norm({a}, {a}.shape[-1:])",
        "F.rms_norm({a}, {a}.shape[-1:], eps=1e-3)",
        "F.group_norm({a}, 2)",
    ],
    "layers": [
        "F.linear({a}, weight(4 * {k}, {a}.size(-1)).to({a}.dtype), weight(4 * {k}).to({a}.dtype))",
        "{a} @ {b}.mT",
        "F.conv2d({a}, weight(4, {a}.size(1), 3, {k}).to({a}.dtype), padding=(1, {k} // 2))",
        "F.conv2d({a}, weight(8, {a}.size(1), 1, 1).to({a}.dtype), stride={k})",
        "F.conv2d({a}, weight({a}.size(1), 1, 3, 3).to({a}.dtype), None, 1, 1, 1, {a}.size(1))",
        "F.conv_transpose2d({a}, weight({a}.size(1), 2, {k}, {k}).to({a}.dtype), stride={k})",
        "torch.cat([{a} @ {b}.mT, ({b} @ {a}.mT).relu()], {i})",
        "({a} @ {b}.mT / {k}).softmax(-1) @ {b}",
        "F.conv1d({a}, weight(3, {a}.size(1), 2).to({a}.dtype), stride={k}, padding=1)",
        "F.conv_transpose2d({a}, weight({a}.size(1), 2, 2, 3).to({a}.dtype), stride={k})",
        "F.batch_norm({a}, weight({a}.size(1)), weight({a}.size(1)).abs() + 1)",
        "F.max_pool2d({a}, 3, {k}, 1, ceil_mode=True)",
        # Large enough for Winograd's method.
        "F.conv2d({a}.repeat(1, 8, 2, 2), weight(32, 8 * {a}.size(1), 3, 3).to({a}.dtype), "
        "padding=1)[:, ::8]",
        "F.avg_pool2d({a}, 2, 1, 1)",
        "F.interpolate({a}, scale_factor={k})",
        "F.interpolate({a}, scale_factor=1.5, mode='bilinear')",
        # Whether a hidden value's NaN spreads depends on the kernel's blocks, in PyTorch too.
        "F.scaled_dot_product_attention({a}, {b}, {b}.nan_to_num(0, 9, -9) if {k} > 1 else {b}, "
        "is_causal={k} > 1)",
    ],
    "indexing": [
        "{a}.index_select({i}, index)",
        "{a}[index - 1]",
        "{a}.index_add({i}, index, {a}.index_select({i}, index * 0))",
        "{a}.index_copy({i}, index[:1], {a}.narrow({i}, 0, 1) * 2)",
        "{a}.scatter_reduce({i}, ({a} > 0).long(), {a}, 'amax')",
        "{a}.gather({i}, ({a} > 0).long())",
    ],
    "one tensor twice": [
        "{a}.scatter({i}, ({a} > 0).long().narrow({i}, 0, 1), {a})",
        "{a}.scatter_add({i}, ({a} > 0).long(), {a})",
        "{a}.index_add({i}, torch.arange({a}.size({i})).flip(0), {a})",
        "(lambda n: n.scatter_add({i}, n, n))(({a} > 0).long())",
        "(lambda n: n.gather({i}, n))(({a} > 0).long())",
        "{a}.masked_scatter({a} > 0, {a})",
        "{a}.addcmul({a}, {a})",
        "{a}.lerp({a}, {a}.sigmoid())",
        "{a}.slice_scatter({a}, {i})",
        "torch.baddbmm({a} @ {a}.mT, {a}, {a}.mT)",
    ],
    "huge counts": [
        "{a}.roll(10**15 + {k}, {i})",
        "{a}[-(2**62) : 2**62]",
        "{a}[..., {k} :: 2**33]",
        "{a}.triu(-(2**40)) + {a}.tril(-(2**32) + {k})",
        "{a}.split(2**62, {i})[0]",
        "{a} * (({a} > 0) * (2**30 + {k}) % 7)",
        "{a} + ({a}.size({i}) * 2**27 + {k}) % 5",
        # The last call's index makes these counts, which no memory holds.
        "{a}.sum() + (index + index // 99 * 2**62).bincount()",
        "{a}[:1].repeat_interleave(1 + index[2:] // 99 * 2**61, 0)",
    ],
    "tiny values": [
        "{a} * 1e-39 * 1e19 * 1e19",
        "{a}.abs().log()",
        "{a}.sign()",
        "({a} - 95).exp() * 1e20 * 1e20",
    ],
    "found sizes": [
        "{a}[{a} > 0].sum() + {a}",
        "{a}[{a} > 0]",
        "({a} > 1).nonzero()",
        "{a}.masked_scatter({a} > 0, {a}[{a} > 0].flip(0))",
        "{a}.nan_to_num().sign().unique(return_counts=True)[1]",
        "{a}[:2].repeat_interleave(index[:2].clamp(max=2), 0)",
    ],
    "loops": [
        "cond(index[0] > 0, lambda x: x * 2, lambda x: x.flip({i}) + 1, ({a}.contiguous(),))",
        "while_loop(lambda n, x: n < {k}, lambda n, x: (n + 1, x * x), (index[0], {a}.tanh()))[1]",
        "scan(lambda total, row: (total + row, total * row), {a}[0] * 1, {a}.contiguous())[1]",
        # Eager's crashes on another rank, which `permute` refuses first.
        "torch.gru({a}.permute(0, 1, 2), {a}[:1] * 0, "
        "[weight(3 * {a}.size(2), {a}.size(2))] * 2, False, 1, 0.0, False, False, False)[0]",
    ],
    "signals": [
        "torch.fft.rfft({a}.nan_to_num(0, 9, -9), 6 + {k}).abs()",
        "torch.view_as_real(torch.complex({a}, {b}) * torch.polar({b}.abs(), {a}.tanh()))",
        "F.interpolate({a}, (3, 2 + {k}), mode='bilinear', antialias=True)",
        "{a}.diagonal_scatter({a}.diagonal({k}) * 2, {k})",
        "({a}.tanh() * 0.9).erfinv()",
        "F.embedding_bag(index, {a}, index[:2].sort().values, mode='mean')",
        "roi_align({a}.nan_to_num(0, 9, -9), weight(2, 5).abs() * torch.arange(5), "
        "2.0, 2, 3, 0, True)",
        "nms({a}.flatten()[:24].view(6, 4).nan_to_num(0, 9, -9).cumsum(1), torch.arange(6.0), 0.1)",
    ],
    "in place": [
        "{a}.add_({b}.clone())",  # Eager's result is undefined if the two overlap.
        "{a}.mul_(2)",
        "{a}.relu_()",
        "{a}.narrow({i}, 0, 1).fill_({k})",
        "{a}.transpose({i}, {j})[1:].neg_()",
        "{a}.index_fill_({i}, index, {k})",
        "{a}.copy_({b}.clone())",
    ],
    "branches": [
        "{a} * 2 if {a}.size({i}) > 1 else {a} * 3",
        "{a} + 1 if {a}.size({i}) % 2 else {a} - 1",
        "{a} * 1 if {a}.size({i}) == 1 else {a}.flip({i})",
        "{a}.abs() if {a}.numel() > 20 * {k} else -{a}",
    ],
}
INPUTS = ("x0", "x1", "x2", "index")
# What takes the place of a few elements of the inputs, and the share that each takes.
VALUES = {
    "ordinary": ((), 0),
    "special": ((math.nan, math.inf, -math.inf, -0.0, 0.0, 1e4), 0.004),
    "outliers": ((1e5, -3e7, 1e9), 0.002),
    "subnormal": ((1e-39, -3e-42, 1.4e-45), 0.1),
}
FINDS_A_SIZE = re.compile("nms|bincount|repeat_interleave.*index")
MOST_ELEMENTS = 30_000


def weight(*shape):
    """The same numbers each time. A dynamic size becomes static here, as in a real layer."""
    shape = [int(size) for size in shape]
    return (torch.arange(math.prod(shape)).view(shape) * 12.9898).sin() / shape[-1] ** 0.5


@dataclass(frozen=True)
class Graph:
    seed: int
    shapes: tuple  # Of the float inputs. "n" and "m" are sizes that change from call to call.
    example: dict
    is_dynamic: bool
    values: str  # A key of `VALUES`.
    has_breaks: bool = False  # Whether it ends torch.compile's graph after some statements.
    statements: tuple = ()  # Pairs of a name and an expression.
    outputs: tuple = ()

    @property
    def text(self):
        lines = [f"{name} = {expression}" for name, expression in self.statements]
        for place in range(len(lines) - 1, 0, -3) if self.has_breaks else ():
            lines.insert(place, "torch._dynamo.graph_break()")
        lines.append(f"return [{', '.join(self.outputs)}]")
        return f"def graph({', '.join(INPUTS)}):\n" + "".join(f"    {x}\n" for x in lines)

    @property
    def description(self):
        dynamic = ", dynamic" * self.is_dynamic
        return f"# {self.shapes}, {self.example}, {self.values}{dynamic}\n{self.text}"

    def function(self):
        file, scope = f"graph{self.seed}.py", {"torch": torch, "F": F, "weight": weight}
        scope |= {
            "cond": cond,
            "scan": scan,
            "while_loop": while_loop,
            "nms": ops.nms,
            "roi_align": ops.roi_align,
        }
        linecache.cache[file] = (0, None, self.text.splitlines(True), file)
        exec(compile(self.text, file, "exec"), scope)
        return scope["graph"]

    def inputs(self, sizes, draw=0):
        generator = torch.Generator().manual_seed(self.seed * 100 + draw)
        shapes = ([sizes.get(size, size) for size in shape] for shape in self.shapes)
        floats = [torch.randn(shape, generator=generator) for shape in shapes]
        values, share = VALUES[self.values]
        for x, value in itertools.product(floats, values):
            x[torch.rand(x.shape, generator=generator) < share] = value
        return *floats, torch.tensor([draw % 2, 0, 1 if draw < 4 else 99])

    def source(self):
        axes = [
            {axis: Dim.AUTO for axis, size in enumerate(shape) if size in self.example}
            for shape in self.shapes
        ]
        dynamic = ((*axes, None),) if self.is_dynamic else None
        return Source(Function(self.function()), self.inputs(self.example), None, dynamic)

    def calls(self):
        """The last has an index out of range."""
        chance = random.Random(self.seed)
        others = [{name: chance.choice([1, 1, 2, 3, 8, 9, 17]) for name in "nm"} for _ in range(3)]
        sizes = [self.example, *(others if self.is_dynamic else [self.example] * 3), self.example]
        return [self.inputs(own, draw) for draw, own in enumerate(sizes)]

    def simpler(self):
        """Graphs that are one step smaller. Some are not valid."""
        for output in self.outputs if len(self.outputs) > 1 else ():
            yield replace(self, outputs=(output,))
        for position, (name, expression) in reversed(list(enumerate(self.statements))):
            rest = self.statements[:position] + self.statements[position + 1 :]
            for operand in dict.fromkeys(re.findall(r"\b[xv]\d+\b", expression)):
                rename = partial(re.sub, rf"\b{name}\b", operand)
                statements = tuple((own, rename(text)) for own, text in rest)
                yield replace(self, statements=statements, outputs=tuple(map(rename, self.outputs)))
        if self.is_dynamic:
            yield replace(self, is_dynamic=False)
        if self.values != "ordinary":
            yield replace(self, values="ordinary")

    def is_valid(self):
        """At the example's sizes and at others, so that it does not hold by coincidence."""
        other = {"n": self.example["n"] + 6, "m": self.example["m"] + 4}
        try:
            results = [self.function()(*self.inputs(sizes)) for sizes in (self.example, other)]
        except (
            RuntimeError,
            IndexError,
            ValueError,
            TypeError,
            AssertionError,
            NotImplementedError,
        ):
            return False
        return all(0 < y.numel() <= MOST_ELEMENTS for each in results for y in each)


def draw(seed, lacks=()):
    """`lacks` are keys of `STATEMENTS` and `VALUES`, and words that no statement may hold."""
    chance = random.Random(seed)
    width, channels = chance.choice([4, 6, 8, 13, 32]), chance.choice([4, 8, 3])
    second = chance.choice([("n", "m", width), ("m", width), (width,), ("n", 1, width)])
    graph = Graph(
        seed,
        shapes=(("n", "m", width), second, ("n", channels, "m", width)),
        example={"n": chance.choice([2, 3]), "m": chance.choice([5, 7, 10])},
        is_dynamic=chance.random() < 0.6,
        values=chance.choice(["ordinary", "special", *(x for x in VALUES if x not in lacks)]),
    )
    ranks, count = dict(zip(INPUTS, map(len, graph.shapes))), chance.randint(3, 9)
    found = set()
    while len(graph.statements) < count:
        names, name = list(ranks), f"v{len(graph.statements)}"
        a = chance.choice(names[-2:] if chance.random() < 0.7 else names)
        i, j = (chance.randrange(max(ranks[a], 1)) for _ in range(2))
        # Export refuses most that asks about a size that depends on values.
        kind = chance.choice(
            ["arithmetic", "dtypes", "reductions"] if a in found else [*STATEMENTS]
        )
        b = a if a in found else chance.choice([a, *(x for x in names if x not in found)])
        text = chance.choice(STATEMENTS[kind]).format(a=a, b=b, i=i, j=j, k=chance.randint(1, 3))
        longer = replace(graph, statements=(*graph.statements, (name, text)), outputs=(name,))
        if not any(word in text or word == kind for word in lacks) and longer.is_valid():
            graph = longer
            found |= (
                {name}
                if a in found or kind == "found sizes" or FINDS_A_SIZE.search(text)
                else set()
            )
            ranks[name] = graph.function()(*graph.inputs(graph.example))[0].dim()
    read = {x for _, text in graph.statements for x in re.findall(r"\bv\d+", text)}
    outputs = (name for name, _ in graph.statements if name not in read or chance.random() < 0.15)
    return replace(graph, outputs=tuple(outputs))
