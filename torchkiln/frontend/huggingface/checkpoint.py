"""Loading a transformers checkpoint, with nothing left at random."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from torchkiln.common.errors import KilnError, summarize
from torchkiln.frontend.compat.quiet import quiet_torch
from torchkiln.frontend.huggingface import adapters
from torchkiln.frontend.huggingface.missing_weights import has_missing, mark_missing
from torchkiln.frontend.huggingface.narrow_weights import widen

# What `torch.compile` and `DistributedDataParallel` add to the keys of a model that they wrap.
_WRAPPED_KEYS = {r"^module\.": "", r"_orig_mod\.": ""}


def load_model(name: str, trust_remote_code: bool, task: str | None, narrows: bool = False) -> Any:
    """Returns a model that computes in f32. If it `narrows`, 16-bit weights may stay so."""
    try:
        import transformers
    except ImportError:
        raise KilnError("hf: models need transformers. Run `pip install transformers`.") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with _explaining_failures(name), quiet_torch():
        adapter = _file_in(name, "adapter_config.json")
        if adapter is None:
            return _loaded(name, name, trust_remote_code, task, narrows=narrows)
        config = json.loads(Path(adapter).read_bytes())
        base = name if _file_in(name, "config.json") else config["base_model_name_or_path"]
        kind = adapters.AUTO_CLASSES.get(config.get("task_type"))
        model = adapters.with_adapter(_loaded(base, name, trust_remote_code, task, kind), name)
        model.name_or_path, model.base_name_or_path = name, base
        return model


@contextlib.contextmanager
def _explaining_failures(name: str) -> Iterator[None]:
    try:
        yield
    except KilnError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise KilnError(
                f"{name} needs its own code to be run. If you trust it, add --trust-remote-code."
            ) from None
        raise KilnError(f"cannot load {name}: {summarize(error)}") from error


def _loaded(
    place: str,
    name: str,
    trusts: bool,
    task: str | None,
    kind: str | None = None,
    *,
    narrows: bool = False,
) -> Any:
    """Loads the weights in `place`, for the repository `name`. `kind` names a class."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=trusts)
    architecture = (config.architectures or [""])[0]
    if task in (None, "embed", "features") and _is_for_sentences(name):
        kind = "AutoModel"  # As sentence-transformers does, whichever head the config names.
    codes = getattr(config, "auto_map", {}).items() if trusts else ()
    remote = (auto for auto, code in codes if code.endswith(f".{architecture}"))
    generates = task == "generate" and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    unnamed = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    chosen = getattr(transformers, kind or next(remote, architecture), unnamed)
    if narrows and (dtype := _dtype_in(place)) is not None:
        model = _from_pretrained(chosen, place, dtype=dtype, trust_remote_code=trusts)
        if not has_missing(model) and widen(model):
            return model
    return _from_pretrained(chosen, place, dtype=torch.float32, trust_remote_code=trusts)


def _dtype_in(place: str) -> torch.dtype | None:
    """Returns the 16-bit type of a checkpoint's weights, if they all have the same one."""
    import safetensors

    index = _file_in(place, "model.safetensors.index.json")
    names = (
        json.loads(Path(index).read_bytes())["weight_map"].values()
        if index
        else ["model.safetensors"]
    )
    kinds: set[str | None] = set()
    for path in (_file_in(place, name) for name in set(names)):
        if path is None:
            return None
        with safetensors.safe_open(path, "numpy") as file:
            kinds.update(file.get_slice(key).get_dtype() for key in file.keys())  # noqa: SIM118
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(
        str(*kinds) if len(kinds) == 1 else ""
    )


def _is_for_sentences(name: str) -> bool:
    listing = _file_in(name, "modules.json")
    return listing is not None and b"Pooling" in Path(listing).read_bytes()


def _from_pretrained(kind: Any, place: str, **options: Any) -> Any:
    model, report = kind.from_pretrained(place, output_loading_info=True, **options)
    unused = report["unexpected_keys"]
    if report["missing_keys"] and any("_orig_mod." in x or x.startswith("module.") for x in unused):
        options["key_mapping"] = _WRAPPED_KEYS
        model, report = kind.from_pretrained(place, output_loading_info=True, **options)
    missing = set(report["missing_keys"])
    if {name.partition(".")[0] for name in missing} == {"pooler"}:
        model.pooler = None  # A checkpoint that was trained without one. Its output is left out.
    else:
        mark_missing(model, missing)
    return model


def beside(model: Any, load: Callable[[str], Any]) -> Any:
    """Returns what `load` finds where the model came from, or None."""
    for place in filter(None, (model.name_or_path, getattr(model, "base_name_or_path", None))):
        with contextlib.suppress(OSError, ValueError, ImportError):
            if (found := load(place)) is not None:
                return found
    return None


def _file_in(place: str, name: str) -> str | None:
    from transformers.utils import cached_file

    try:
        return cached_file(place, name)
    except (OSError, ValueError):
        return None


def file_beside(model: Any, name: str) -> str | None:
    return beside(model, lambda place: _file_in(place, name))


def timm_classifier_of(model: Any) -> Any:
    """Returns the whole timm model, if transformers has loaded it without its head."""
    import transformers

    if type(model).__name__ != "TimmWrapperModel" or not model.config.num_labels:
        return None
    kind = transformers.TimmWrapperForImageClassification
    with quiet_torch():
        whole = beside(model, lambda place: _from_pretrained(kind, place, dtype=model.dtype))
    return whole and whole.timm_model.eval()
