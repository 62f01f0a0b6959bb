"""Models of the PEFT library, as plain transformers models with their adapters merged in."""

import copy
import sys
import warnings
from typing import Any

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend.export.capture import require_values

# By an adapter's task type, the class of transformers that it was trained on.
AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


def is_adapted(model: Any) -> bool:
    library = sys.modules.get("peft")
    return library is not None and isinstance(model, library.PeftModel)


def merged_copy(model: Any) -> Any:
    require_values(model)
    return _merged(copy.deepcopy(model))


def with_adapter(base: Any, place: str) -> Any:
    try:
        import peft
    except ImportError:
        raise KilnError(
            f"{place} holds an adapter, which needs peft. Run `pip install peft`."
        ) from None
    if getattr(base, "_hf_peft_config_loaded", False):
        return base  # It lay beside the weights, so transformers has put it in.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return _merged(peft.PeftModel.from_pretrained(base, place))


def _merged(model: Any) -> Any:
    try:
        return model.merge_and_unload(safe_merge=True)
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise KilnError(
            f"the {model.active_peft_config.peft_type.value} adapter cannot be merged into the "
            f"model's weights: {summarize(error, 200)} Compile the PeftModel without a task."
        ) from error
