"""The outputs that a task adds to a transformers model, or keeps of it."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.common.errors import KilnError
from torchkiln.frontend.huggingface.checkpoint import timm_classifier_of
from torchkiln.frontend.huggingface.model_copy import for_inference
from torchkiln.frontend.huggingface.sentence_head import SentenceHead, sentence_head_of

_log = logging.getLogger("torchkiln")
_OUTPUTS = {"classify": "logits", "embed": "sentence_embedding"}

_Outputs = dict[str, Any]


def _finish_with(model: Any, finish: Callable[[Any, _Outputs, _Outputs], _Outputs]) -> None:
    """Adds a hook that rewrites the model's outputs.

    `finish` gets the model, its inputs and outputs.
    """
    names = list(inspect.signature(model.forward).parameters)

    def hook(model: Any, args: tuple[Any, ...], kwargs: _Outputs, output: Any) -> _Outputs:
        return finish(model, dict(zip(names, args)) | kwargs, dict(output))

    model.config.return_dict = True
    model.register_forward_hook(hook, with_kwargs=True)


def _with_logits(model: Any, _inputs: _Outputs, outputs: _Outputs) -> _Outputs:
    return outputs | {"logits": model.added_head.forward_head(outputs["last_hidden_state"])}


def _with_embedding(model: Any, inputs: _Outputs, outputs: _Outputs) -> _Outputs:
    embedding = model.added_head(outputs["last_hidden_state"], inputs.get("attention_mask"))
    return outputs | {"sentence_embedding": embedding}


def _tie_batches(_model: Any, _args: Any, inputs: _Outputs) -> None:
    """Requires the mask to have as many rows as the ids.

    transformers would ignore any further ones.
    """
    if inputs.get("attention_mask") is not None and inputs.get("input_ids") is not None:
        torch._check(inputs["attention_mask"].size(0) == inputs["input_ids"].size(0))


def fitted(given: Any, task: str | None) -> Any:
    """Returns a copy of the model with the outputs of `task`.

    With no task, it has the model's own outputs and then any that it lacks.
    """
    model = for_inference(given.base_model if task in ("features", "embed") else given)
    model.register_forward_pre_hook(_tie_batches, with_kwargs=True)
    name = type(given).__name__
    if task in (None, "classify") and (classifier := timm_classifier_of(given)):
        model.added_head = classifier
        _finish_with(model, _with_logits)
    elif task == "classify" and "Classification" not in name:
        raise KilnError(
            f"{name} has no head that classifies. Choose a checkpoint that was fine-tuned to, "
            "or the task features."
        )
    elif task == "embed" or (task is None and given.base_model is given):
        head = _sentence_head(given, is_needed=task is not None)
        if head is not None:
            model.added_head = head.to(model.dtype).eval()
            _finish_with(model, _with_embedding)
    if kept := _OUTPUTS.get(task or ""):
        _finish_with(model, lambda _model, _inputs, outputs: {kept: outputs[kept]})
    return model


def _sentence_head(model: Any, *, is_needed: bool) -> SentenceHead | None:
    takes_text = model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    try:
        if is_needed and not (takes_text and not model.config.sub_configs):
            raise KilnError(
                f"{type(model).__name__} is not a text encoder, so it has no sentence embedding. "
                "Choose the task features."
            )
        head = sentence_head_of(model) if takes_text else None
    except KilnError as error:
        if is_needed:
            raise
        _log.warning("torchkiln: there is no sentence_embedding: %s", error)
        return None
    if head is None and is_needed:
        # As sentence-transformers chooses.
        is_causal = (model.config.architectures or [""])[0].endswith("ForCausalLM")
        is_causal = is_causal and getattr(model.config, "is_causal", True)
        _log.warning(
            "torchkiln: the checkpoint names no pooling, so the embedding is %s, not normalized.",
            "that of its last token" if is_causal else "the mean of its tokens",
        )
        return SentenceHead(["lasttoken" if is_causal else "mean"], [], {"has_no_modules": True})
    return head
