"""Quantizing with PyTorch's PT2E flow, as a user would."""

from typing import Any

import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


def quantized(
    model: torch.nn.Module,
    inputs: tuple[torch.Tensor, ...],
    *,
    dynamic: bool = False,
    calibration: Any = (),
) -> torch.nn.Module:
    """Convolutions and linears get uint8 inputs, and int8 weights with a scale for each output."""
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=dynamic)
    quantizer = (
        x86.X86InductorQuantizer().set_global(config).set_function_type_qconfig(torch.matmul, None)
    )
    graph = torch.export.export(model.eval(), inputs).module()
    graph.graph.eliminate_dead_code()  # The quantizer fails on a layer whose result is unused.
    prepared = prepare_pt2e(graph, quantizer)
    for batch in calibration or [inputs]:
        prepared(*batch)
    return convert_pt2e(prepared)
