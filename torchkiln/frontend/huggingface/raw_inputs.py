"""All that a file needs to embed or classify raw texts or images."""

from dataclasses import dataclass, replace
from typing import Any

from torchkiln.common.errors import KilnError
from torchkiln.common.signature import Signature
from torchkiln.common.task import CLASSIFY, IDS, TOKEN_INPUTS, Task
from torchkiln.frontend.huggingface.image_input import image_input_of
from torchkiln.frontend.huggingface.text_input import text_input_of


@dataclass(frozen=True)
class RawInputs:
    task: Task
    tokenizer: str | None = None  # As JSON.

    def fitted_to(self, signature: Signature) -> "RawInputs":
        """The user may have given the module other inputs than the checkpoint's usual ones."""
        task, specs = self.task, signature.inputs
        fits, wanted = True, ", ".join(TOKEN_INPUTS)
        if task.text:
            fits = all(x.name in TOKEN_INPUTS and len(x.shape) == 2 for x in specs)
        elif task.image:
            wanted = "--input pixel_values=1x3x{}x{}".format(*task.image.crop)
            sizes = zip(specs[0].shape[1:], (3, *task.image.crop))
            fits = len(specs) == 1 and all(x == y or isinstance(x, str) for x, y in sizes)
        if not fits:
            return _lacking(task, f"it was compiled for other inputs than {wanted}")
        if not task.lacks and len(signature.outputs[0].shape) != 2:
            return _lacking(task, "it gives more than one result for each item")
        return self


def _lacking(task: Task, reason: str) -> RawInputs:
    return RawInputs(replace(task, text=None, image=None, lacks=reason.rstrip(".")))


def raw_inputs_of(model: Any, name: str) -> RawInputs:
    """`model` has the outputs of the task `name`."""
    task, config = Task(name), model.config
    if name == CLASSIFY:
        labels = [str(config.id2label.get(x, x)) for x in range(config.num_labels)]
        task = replace(task, labels=labels, activation=_activation(config))
    try:
        if model.main_input_name == "pixel_values":
            return RawInputs(replace(task, image=image_input_of(model)))
        if model.main_input_name != IDS:
            raise KilnError(f"its model takes {model.main_input_name}, and not texts or images")
        settings = getattr(getattr(model, "added_head", None), "settings", {})
        text, tokenizer = text_input_of(model, settings)
        return RawInputs(replace(task, text=text), tokenizer)
    except KilnError as error:
        return _lacking(task, str(error))


def _activation(config: Any) -> str | None:
    """As transformers' pipelines choose."""
    if config.problem_type == "regression":
        return None
    is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if is_independent else "softmax"
