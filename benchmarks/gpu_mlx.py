"""The GPU suite's single kernels in MLX, Apple's own array library."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.scaling import median_microseconds


def _functions(mx: Any) -> dict[str, Callable[..., Callable[..., Any]]]:
    """Each takes the case's inputs, makes any weights, and returns the function to time."""

    def weights(*shape: int) -> Any:
        mx.eval(found := (mx.random.normal(shape) / 20).astype(mx.float16))
        return found

    def plain(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *_: function

    def quantized(bits: int) -> Callable[..., Any]:
        def make(x: Any) -> Callable[..., Any]:
            mx.eval(packed := mx.quantize(weights(x.shape[-1], x.shape[-1]), 32, bits))
            return lambda x: mx.quantized_matmul(x, *packed, group_size=32, bits=bits)

        return make

    def convolution(x: Any, groups: int = 1) -> Callable[..., Any]:
        filters = weights(x.shape[-1], 3, 3, x.shape[-1] // groups)
        return lambda x: mx.conv2d(x, filters, padding=1, groups=groups)

    def stem(_: Any) -> Callable[..., Any]:
        filters = weights(64, 7, 7, 3)
        return lambda x: mx.conv2d(x.transpose(0, 2, 3, 1), filters, stride=2, padding=3)

    def attend(q: Any, k: Any, v: Any) -> Any:
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5)

    def places(x: Any, count: int) -> Any:
        return (x * 1e4).astype(mx.int32) % count

    return {
        **dict.fromkeys(("matmul", "matmul_f32", "matvec"), plain(lambda x, y: x @ y.T)),
        **dict.fromkeys(("attention", "attention_one_query"), plain(attend)),
        **dict.fromkeys(("matvec_int4", "matmul_int4"), quantized(4)),
        **dict.fromkeys(("softmax", "long_rows"), plain(lambda x: mx.softmax(x, -1, precise=True))),
        "matvec_int8": quantized(8),
        "convolution": convolution,
        "depthwise": lambda x: convolution(x, x.shape[-1]),
        "stem": stem,
        "rms_norm": plain(lambda x: mx.fast.rms_norm(x, None, 1e-6)),
        "layer_norm": plain(lambda x: mx.fast.layer_norm(x, None, None, 1e-5)),
        "scatter_add": plain(lambda x, at, new: x.at[places(at, len(x))].add(new)),
        "embedding_bag": plain(lambda table, at: table[places(at, len(table))].mean(1)),
    }


def microseconds_in_mlx(name: str, inputs: Sequence[np.ndarray], seconds: float) -> float | None:
    """Returns None for a case that MLX has no op for."""
    import mlx.core as mx

    if (make := _functions(mx).get(name)) is None:
        return None
    function = make(*(arrays := [mx.array(x) for x in inputs]))
    return median_microseconds(lambda: mx.eval(function(*arrays)), seconds)
