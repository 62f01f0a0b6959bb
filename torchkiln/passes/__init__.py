"""Rewrites from torch ops to fused `kiln` ops, in the order that they run."""

from torchkiln.common.dtypes import BY_NAME
from torchkiln.ir.rewrite import Pass
from torchkiln.passes.decompose import (
    blocked_scan,
    concat,
    convolutions,
    fft,
    gathered_products,
    nms,
    pairwise_sort,
    phases,
    radix_sort,
    recurrences,
    sorted_scatters,
    top_k,
)
from torchkiln.passes.decompose import reductions as split_reductions
from torchkiln.passes.fold import batch_norm, channels_last, prune, reshapes
from torchkiln.passes.fuse import attention, concats, epilogues, maps, matmuls
from torchkiln.passes.quantize import precision, prequantized
from torchkiln.passes.torch_to_kiln import (
    antialias,
    bags,
    col2im,
    creation,
    deformable,
    detection,
    distances,
    elementwise,
    fourier,
    gathers,
    grid_sample,
    histograms,
    integer_layers,
    matmul,
    norms,
    quantization,
    recurrent,
    reductions,
    rms_norm,
    scans,
    scatters,
    selections,
    shuffles,
    sorts,
    views,
    windows,
)

# These match several torch ops at once, so they must see them before any is converted.
_IDIOMS = Pass(
    "convert-idioms",
    "Convert RMSNorm and quantized layers, however they are spelt",
    rms_norm.PASS,
    rms_norm.BACKWARD,
    integer_layers.KEEP_NARROW,
    integer_layers.PASS,
)
_OPS = Pass(
    "convert-ops",
    "Turn each torch op into kiln ops",
    bags.PASS,
    histograms.PASS,
    creation.PASS,
    distances.PASS,
    shuffles.PASS,
    detection.PASS,
    deformable.PASS,
    col2im.PASS,
    elementwise.PASS,
    fourier.PASS,
    matmul.PASS,
    norms.PASS,
    sorts.PASS,
    quantization.PASS,
    recurrent.PASS,
    reductions.PASS,
    grid_sample.PASS,
    scans.PASS,
    scatters.PASS,
    selections.PASS,
    antialias.PASS,
    views.PASS,
    gathers.PASS,
    windows.PASS,
)
TORCH_TO_KILN: tuple[Pass, ...] = (_IDIOMS, _OPS, prune.PASS)
FOLD: tuple[Pass, ...] = (channels_last.PASS, batch_norm.PASS, batch_norm.DECOMPOSE)
FUSE: tuple[Pass, ...] = (
    fft.PASS,
    recurrences.PASS,
    nms.PASS,
    radix_sort.PASS,
    pairwise_sort.PASS,
    blocked_scan.PASS,
    convolutions.POINTWISE,
    convolutions.TRANSPOSED,
    concat.PASS,
    gathered_products.PASS,
    maps.ELEMENTWISE,
    prequantized.PASS,
    reshapes.PASS,
    maps.ELEMENTWISE,
    epilogues.PASS,
    matmuls.PASS,
    maps.REDUCTIONS,
    prune.PASS,
)
# What a CPU runs in place of some of those. Its own kernels do the rest.
_ON_CPU: dict[Pass, list[Pass]] = {
    concat.PASS: [concat.EXCEPT_OF_LAYERS],
    convolutions.TRANSPOSED: [phases.PASS, convolutions.TRANSPOSED],
    pairwise_sort.PASS: [top_k.PASS, pairwise_sort.OF_SHORT_ROWS],
    blocked_scan.PASS: [blocked_scan.OF_LOGARITHMS],
    recurrences.PASS: [recurrences.WITHOUT_KERNELS],
    gathered_products.PASS: [gathered_products.PASS, gathered_products.OF_INPUTS],
    fft.PASS: [fft.WITHOUT_KERNEL],
    nms.PASS: [],
    radix_sort.PASS: [],
}
FUSE_FOR_CPU = tuple(own for step in FUSE for own in _ON_CPU.get(step, [step]))
FUSE_FOR_GPU = (sorted_scatters.PASS, *FUSE)
BEFORE_CPU_KERNELS = (attention.PASS, split_reductions.PASS, concats.PASS)
# TOSA has no fused ops, but a layer and its requantization must be seen together.
FUSE_FOR_TOSA: tuple[Pass, ...] = (
    fft.PASS,
    recurrences.UNROLLED,
    pairwise_sort.PASS,
    blocked_scan.PASS,
    convolutions.TRANSPOSED,
    maps.ELEMENTWISE,
    epilogues.PASS,
)


def for_precision(name: str, scope: precision.Scope) -> tuple[Pass, ...]:
    narrow = precision.to_16_bits(BY_NAME[name], scope)
    return (narrow,) if scope == "weights" else (narrow, epilogues.PASS, maps.REDUCTIONS)


# The torch ops that the front end must not decompose.
CONVERTED_OPS = frozenset().union(*(step.op_names for step in TORCH_TO_KILN))
