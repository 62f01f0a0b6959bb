"""`--quantize int8-weights`: a quarter of the memory traffic, with no calibration."""

import numpy as np

from torchkiln.dialect import Matmul, build
from torchkiln.dialect.scalar import ACCUMULATOR, Scalar, read, substitute
from torchkiln.ir.constants import array_of, derive
from torchkiln.ir.program import keeps_floats
from torchkiln.ir.rewrite import Pass
from torchkiln.ir.tensor import Tensor

PASS = Pass("quantize-weights", "Store each matmul's weight as int8, with a scale for each output")


def _scales(weight: np.ndarray) -> np.ndarray:
    largest = np.maximum(weight.max(0), -weight.min(0)).astype(np.float32)
    return np.where(largest > 0, largest / 127, 1)


@PASS.rewrite(Matmul)
def quantize(op: Matmul) -> Tensor | None:
    weight = array_of(op.rhs)
    if (
        weight is None
        or keeps_floats(op.origin)
        or weight.ndim != 2
        or not op.rhs.dtype.is_float
        or not weight.size
        or not np.isfinite(weight).all()
    ):
        return None
    scales, columns = derive("scales", [op.rhs], _scales), op.type.shape[-1]
    integers = derive(
        "int8", [op.rhs], lambda x: np.rint(x.astype(np.float32) / array_of(scales)).astype(np.int8)
    )

    def scaled(node: Scalar) -> Scalar | None:
        if node.op != ACCUMULATOR:
            return None
        return node * read(build.narrow(scales, 0, node.detail * columns, columns)).to(node.dtype)

    return op.but(rhs=integers, epilogue=substitute([op.epilogue], scaled)[0]).emit()
