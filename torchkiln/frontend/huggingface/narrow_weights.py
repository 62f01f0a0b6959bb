"""A model that computes in f32, and keeps its checkpoint's 16-bit matrices as they are.

Widening is exact, so its results are those of the checkpoint loaded in f32, from half the memory.
"""

import copy
import itertools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from torchkiln.common import spilling
from torchkiln.common.torch_tensors import to_array, to_tensor

_AT_ONCE = 1 << 22  # Weights that are widened.


@torch.library.custom_op("kiln::widening_linear", mutates_args=())
def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    pieces = weight.split(max(_AT_ONCE // weight.size(1), 1))
    result = torch.cat([functional.linear(x, piece.to(x.dtype)) for piece in pieces], -1)
    spilling.release()
    return result if bias is None else result.add_(bias)


@_linear.register_fake
def _(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.size(0)))


@torch.library.custom_op("kiln::widening_embedding", mutates_args=())
def _embedding(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return functional.embedding(index, table).to(torch.promote_types(table.dtype, torch.float32))


@_embedding.register_fake
def _(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return table.new_empty((*index.shape, table.size(1)), dtype=torch.float32)


class _Narrow:
    stored: torch.Tensor  # A buffer, so that the model's dtype is that of its other weights.

    @property
    def weight(self) -> torch.Tensor:
        return self.stored.float()


class NarrowLinear(_Narrow, nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _linear(x, self.stored, self.bias)


class NarrowEmbedding(_Narrow, nn.Embedding):
    def forward(self, index: torch.Tensor) -> torch.Tensor:
        return _embedding(self.stored, index)


def _narrow_class(layer: nn.Module) -> type | None:
    if type(layer) is nn.Linear:
        return NarrowLinear
    if not isinstance(layer, nn.Embedding) or layer.max_norm is not None:
        return None
    if type(layer) is nn.Embedding:
        return NarrowEmbedding
    # Such a class only scales what its base class looks up.
    is_scaled = type(layer).__name__.endswith("ScaledWordEmbedding")
    return type(type(layer).__name__, (type(layer), NarrowEmbedding), {}) if is_scaled else None


def widen(model: Any) -> bool:
    """Changes a model that was loaded in 16 bits. Returns False if it must be loaded in f32."""
    if getattr(model, "_keys_to_ignore_on_save", None) or not _restore_buffers(model):
        return False  # It has computed some of its own values, and rounded them.
    is_large = sum(x.nbytes for x in model.parameters()) >= spilling.LEAST_MODEL_BYTES
    stored: dict[int, torch.Tensor] = {}  # By address, since a head may be tied to an embedding.
    originals = []
    for layer in model.modules():
        if kind := _narrow_class(layer):
            originals.append(weight := layer._parameters.pop("weight").detach())
            if weight.data_ptr() not in stored:
                kept = to_tensor(spilling.spilled(to_array(weight))) if is_large else weight
                stored[weight.data_ptr()] = kept
            layer.__class__ = kind
            layer.register_buffer("stored", stored[weight.data_ptr()])
    narrow = set(map(id, stored.values()))
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point() and tensor.element_size() == 2 and id(tensor) not in narrow:
            tensor.data = tensor.data.float()
    for config in (
        x.config for x in model.modules() if hasattr(getattr(x, "config", None), "dtype")
    ):
        config.dtype = torch.float32
    return model.dtype == torch.float32


def _restore_buffers(model: Any) -> bool:
    """Gives the buffers that no checkpoint holds the values that they would have in f32."""
    from transformers.initialization import no_init_weights

    saved = model.state_dict().keys()
    own = {name: x for name, x in model.named_buffers(remove_duplicate=False) if name not in saved}
    rounded = {name: x for name, x in own.items() if x.dtype == model.dtype}
    if not rounded:
        return True
    with no_init_weights():  # Weights that are never written take no memory.
        blank = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    for name, buffer in rounded.items():
        if not torch.equal((exact := blank.get_buffer(name)).to(buffer.dtype), buffer):
            return False
        buffer.data = exact
    return True
