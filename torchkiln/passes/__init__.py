"""Rewrites from torch ops to fused `kiln` ops, in the order that they run."""

from torchkiln.common.dtypes import BY_NAME
from torchkiln.ir.rewrite import Pass
from torchkiln.passes import (
    channels_last,
    concat_to_map,
    decompose_convolutions,
    decompose_distances,
    decompose_shuffles,
    fold_batch_norm,
    fuse_attention,
    fuse_epilogues,
    fuse_maps,
    gathered_products,
    integer_layers,
    keep_encodings,
    merge_matmuls,
    narrow_operands,
    outline_rms_norm,
    place_concats,
    prune,
    rank_by_digits,
    rank_by_pairs,
    scan_in_blocks,
    sink_reshapes,
    split_reductions,
    step_recurrences,
    suppress_in_rounds,
)
from torchkiln.passes.raising import (
    bags,
    counting,
    creation,
    detection,
    elementwise,
    fourier,
    gathers,
    matmul,
    norms,
    orderings,
    quantization,
    recurrent,
    reductions,
    sampling,
    scans,
    scatters,
    selections,
    smoothing,
    views,
    windows,
)

# These match several torch ops at once, so they must see them before any is raised.
_IDIOMS = Pass(
    "raise-idioms",
    "Raise RMSNorm and quantized layers, however they are spelt",
    outline_rms_norm.PASS,
    outline_rms_norm.BACKWARD,
    integer_layers.KEEP_NARROW,
    integer_layers.PASS,
)
_OPS = Pass(
    "raise-ops",
    "Turn each torch op into kiln ops",
    bags.PASS,
    counting.PASS,
    creation.PASS,
    decompose_distances.PASS,
    decompose_shuffles.PASS,
    detection.PASS,
    elementwise.PASS,
    fourier.PASS,
    matmul.PASS,
    norms.PASS,
    orderings.PASS,
    quantization.PASS,
    recurrent.PASS,
    reductions.PASS,
    sampling.PASS,
    scans.PASS,
    scatters.PASS,
    selections.PASS,
    smoothing.PASS,
    views.PASS,
    gathers.PASS,
    windows.PASS,
)
RAISE: tuple[Pass, ...] = (_IDIOMS, _OPS, prune.PASS)
FOLD: tuple[Pass, ...] = (channels_last.PASS, fold_batch_norm.PASS, fold_batch_norm.DECOMPOSE)
FUSE: tuple[Pass, ...] = (
    step_recurrences.PASS,
    suppress_in_rounds.PASS,
    rank_by_digits.PASS,
    rank_by_pairs.PASS,
    scan_in_blocks.PASS,
    decompose_convolutions.POINTWISE,
    decompose_convolutions.TRANSPOSED,
    concat_to_map.PASS,
    gathered_products.PASS,
    fuse_maps.ELEMENTWISE,
    keep_encodings.PASS,
    sink_reshapes.PASS,
    fuse_maps.ELEMENTWISE,
    fuse_epilogues.PASS,
    merge_matmuls.PASS,
    fuse_maps.REDUCTIONS,
    prune.PASS,
)
# Its own kernels do the rest of these.
_ON_CPU = {
    concat_to_map.PASS: concat_to_map.EXCEPT_OF_LAYERS,
    rank_by_pairs.PASS: rank_by_pairs.OF_SHORT_ROWS,
    scan_in_blocks.PASS: scan_in_blocks.OF_LOGARITHMS,
    step_recurrences.PASS: step_recurrences.WITHOUT_KERNELS,
}
_NOT_ON_CPU = (suppress_in_rounds.PASS, rank_by_digits.PASS)
FUSE_FOR_CPU = tuple(_ON_CPU.get(step, step) for step in FUSE if step not in _NOT_ON_CPU)
BEFORE_CPU_KERNELS = (fuse_attention.PASS, split_reductions.PASS, place_concats.PASS)
# TOSA has no fused ops, but a layer and its requantization must be seen together.
FUSE_FOR_TOSA: tuple[Pass, ...] = (
    step_recurrences.UNROLLED,
    rank_by_pairs.PASS,
    scan_in_blocks.PASS,
    decompose_convolutions.TRANSPOSED,
    fuse_maps.ELEMENTWISE,
    fuse_epilogues.PASS,
)


def for_precision(name: str, *, only_weights: bool) -> tuple[Pass, ...]:
    narrow = narrow_operands.to_16_bits(BY_NAME[name], only_weights=only_weights)
    return (narrow,) if only_weights else (narrow, fuse_epilogues.PASS, fuse_maps.REDUCTIONS)


# The torch ops that the front end must not decompose.
RAISED_OPS = frozenset().union(*(step.op_names for step in RAISE))
