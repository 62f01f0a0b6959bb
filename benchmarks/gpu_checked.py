"""Building the modules that the GPU suite checks, each with the results that it must give."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_cases import DTYPES, WITH_STATE, dynamic_shapes
from benchmarks.gpu_checks import CALLS_AT_A_SHAPE, IDS, calls_at, thinned
from torchkiln.common.options import Options
from torchkiln.common.shapes import bind_symbols, shapes_of
from torchkiln.driver.compile import compile_sources, stand_in_for
from torchkiln.driver.trace import trace
from torchkiln.frontend.sources.source import Source
from torchkiln.frontend.tasks import job_for
from torchkiln.pipeline.iree_backend import IreeBackend
from torchkiln.runtime.module import Module, engine_of, entry_of
from torchkiln.verify.trial_sizes import essential_sizes

GENERATION = "generation"
_INT8_WEIGHTS, _INT8, _INT4 = ({"quantize": x} for x in ("int8-weights", "int8", "int4-weights"))
# Forms beyond f32 with static sizes and f16 with dynamic ones, for kernels that those miss.
_MORE_FORMS: dict[str, dict[str, dict[str, Any]]] = {
    "linear": {"int8-weights": _INT8_WEIGHTS, "int8": _INT8, "int4": _INT4},
    "matvec": {"int8-weights": _INT8_WEIGHTS, "int4": _INT4},
    "attention": {"bf16": {"precision": "bf16"}, "tf32": {"precision": "tf32"}},
    "resnet": {"mixed": {"precision": "f16"}, "tf32": {"precision": "tf32"}},
}
_TARGETS = {"bf16": ("cpu", "cuda"), "tf32": ("cuda",)}
_OTHER_SHAPES = 2


def build_checked(name: str, options: Options, folder: Path) -> None:
    forms: list[tuple[str, str, dict[str, Any]]] = [("f32", "f32", {}), ("f16", "f16", {})]
    forms += [(label, "f32", choices) for label, choices in _MORE_FORMS.get(name, {}).items()]
    for label, dtype, choices in forms:
        if options.target not in _TARGETS.get(label, [options.target]):
            continue
        model, inputs = WITH_STATE[name].make(DTYPES[dtype])
        shapes = dynamic_shapes(WITH_STATE[name], model, inputs) if dtype == "f16" else None
        source, own = (
            Source(model, inputs, None, shapes, is_made_up=True),
            replace(options, **choices),
        )
        module, file = compile_sources({"main": source}, own), folder / f"{name}-{label}.vmfb"
        module.save(file)
        _store_results(module, source, own, file)
        print(file.stem, flush=True)


def _store_results(module: Module, source: Source, options: Options, file: Path) -> None:
    """Eager's, or after rounding those of a build for the CPU. State carries from call to call."""
    signature, traced = entry_of(module, "main").signature, trace({"main": source})
    shapes = [[list(x.shape) for x in source.args or ()]]
    others = (
        shapes_of(signature.inputs, x)
        for x in essential_sizes(signature, bind_symbols(signature, shapes[0]))
    )
    shapes += [x for x in others if x != shapes[0] and all(map(all, x))][-_OTHER_SHAPES:]
    run = traced.references["main"].run
    if options.roundings:
        twin = entry_of(stand_in_for(IreeBackend(options)).build(traced), "main")
        run = lambda inputs: twin.run(inputs)[0]  # type: ignore[assignment,misc]  # noqa: E731
    calls = map(run, calls_at(shapes, [spec.dtype for spec in signature.inputs]))
    results = {f"{i}.{j}": thinned(x) for i, own in enumerate(calls) for j, x in enumerate(own)}
    np.savez(file.with_suffix(".npz"), allow_pickle=False, **results)
    limits = engine_of(module).archive.metadata.samples[0].tolerances
    file.with_suffix(".json").write_text(json.dumps({"shapes": shapes, "limits": limits}))


def build_generation(options: Options, folder: Path) -> None:
    """A small Llama with transformers' tokens, and in int4 with only its own samples."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    model = transformers.LlamaForCausalLM(config).eval()
    prompts = torch.randint(IDS, (CALLS_AT_A_SHAPE, 5))
    whole = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=6)
    texts = [[x[:5], x[5:]] for x in whole.tolist()]
    for label, quantize in (("f32", None), ("int4", "int4-weights")):
        job, file = (
            job_for(Source(model), "generate", 32, options=options),
            folder / f"llama-{label}.vmfb",
        )
        compile_sources(job.sources, replace(options, quantize=quantize), None, job.generator).save(
            file
        )
        file.with_suffix(".json").write_text(json.dumps([] if quantize else texts))
        print(file.stem, flush=True)
