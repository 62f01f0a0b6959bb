"""`Module` and `load`."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln.common.dtypes import find_dtype
from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.files import PathLike
from torchkiln.common.shapes import describe_guard
from torchkiln.common.signature import Signature
from torchkiln.common.task import CLASSIFY, EMBED
from torchkiln.common.torch_tensors import is_torch_tensor, to_array
from torchkiln.runtime.call.entry import EntryPoint
from torchkiln.runtime.call.state import State
from torchkiln.runtime.devices.hal import IREE_ERRORS
from torchkiln.runtime.engine import Engine, check_host, failure
from torchkiln.runtime.format import save as saving
from torchkiln.runtime.format import weights as weights_file
from torchkiln.runtime.format.archive import Archive, from_bytes, read_file
from torchkiln.runtime.format.levels import levels_of
from torchkiln.runtime.generation.generate import TextGenerator
from torchkiln.runtime.generation.reply import Reply, job_of
from torchkiln.runtime.generation.request import request_for
from torchkiln.runtime.generation.text import Text
from torchkiln.runtime.memory.buffers import aligned_copy
from torchkiln.runtime.memory.device_array import DeviceArray
from torchkiln.runtime.native.abi import is_library_path
from torchkiln.runtime.native.engine import engine_for
from torchkiln.runtime.tasks.runner import TaskRunner, is_one_item, task_of


class Module:
    """A compiled model. Call it as you would call the model.

    Get one from `torchkiln.compile` or `torchkiln.load`. It opens its device at the first call.
    """

    def __init__(self, engine: Engine, state: State | None = None) -> None:
        self._engine, self._state = engine, state or State(engine.archive)
        signatures = engine.archive.metadata.entry_points
        self._entries = {item.name: EntryPoint(item, engine, self._state) for item in signatures}
        self._generators: dict[int, TextGenerator] = {}  # A forked child needs its own locks.
        self._text: Text | None = None
        self._runner: TaskRunner | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._entries["main"].call(args, kwargs)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        """Another entry point: `module["decode"](token)`."""
        return entry_of(self, name).__call__

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[str | int] | str | int | None = None,
        *,
        num_beams: int | None = None,
        repetition_penalty: float | None = None,
        min_p: float | None = None,
        logprobs: int | None = None,
        schema: Mapping[str, Any] | str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template: Mapping[str, Any] | None = None,
        language: str | None = None,
    ) -> Reply:
        """Iterate over the reply for its text as it comes, or read its `text` or `tokens`.

        The module must be compiled with `task="generate"`. An option that is None comes from the
        checkpoint's generation config.

        Args:
            prompt: A string, a list of chat messages, a list of token ids, or audio samples.
            temperature: 0 takes the likeliest token each time.
            stop: Strings to stop before, or token ids in place of the model's own stop tokens.
                `()` never stops early.
            logprobs: Report each token's log-probability, and that of so many of the likeliest.
            schema: A JSON schema that the reply must satisfy.
            tools: Functions that the model may call, as transformers' chat templates take them.
            template: Further variables for the chat template.
            language: Of the speech, such as `"fr"`.
        """
        generator = generator_of(self)
        request = request_for(
            generator.generation,
            *(max_new_tokens, temperature, top_k, top_p, seed, stop),
            num_beams=num_beams,
            repetition_penalty=repetition_penalty,
            min_p=min_p,
            logprobs=logprobs,
            schema=schema,
            tools=tools,
            template=template,
            language=language,
        )
        return generator.reply_to(prompt, request)

    def generate_many(self, prompts: Iterable[Any], *args: Any, **kwargs: Any) -> list[Reply]:
        """Return what `generate` does for each prompt. The replies are decoded together.

        A step takes as many as the `batch` that the module was compiled with.
        """
        generator = generator_of(self)
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise KilnError("generate_many takes a list of prompts. For one, call generate.")
        replies = [self.generate(prompt, *args, **kwargs) for prompt in prompts]
        for reply in replies if generator.generation.batch > 1 else ():
            generator.scheduler.join(job_of(reply), to_the_end=True)
        return replies

    def embed(self, texts: Iterable[str] | str, prompt_name: str | None = None) -> np.ndarray:
        """Return a row for each text, as sentence-transformers' `encode` does.

        The module must be compiled with `task="embed"`. `prompt_name` chooses among the
        checkpoint's prompts, such as `"query"`.
        """
        runner = runner_of(self, EMBED)
        if is_one_item(texts):
            return runner.rows([texts], prompt_name)[0]
        return runner.rows(texts, prompt_name)

    def classify(self, items: Any, *, truncation: bool = False) -> Any:
        """Return `{label: score}` for each item, best first, as transformers' pipelines do.

        The module must be compiled with `task="classify"`. An item is a text, a pair of texts, or
        an image: a path, a file's bytes, a Pillow image or a uint8 array. A text over the model's
        limit is an error, unless `truncation` lets its rest be dropped.
        """
        runner = runner_of(self, CLASSIFY)
        if is_one_item(items):
            return runner.labelled(runner.rows([items], truncation=truncation)[0])
        return list(map(runner.labelled, runner.rows(items, truncation=truncation)))

    @property
    def info(self) -> dict[str, Any]:
        """What `kiln inspect --json` prints."""
        metadata, level = self._engine.archive.metadata, self._engine.level
        levels = levels_of(self._engine.archive) if metadata.target == "cpu" else []
        entry_points = {item.name: _describe(item) for item in metadata.entry_points}
        return copy.deepcopy(
            {
                "format": self._engine.archive.version,
                "versions": metadata.versions,
                "target": metadata.target,
                "hardware": level.hardware,
                "levels": {
                    x.hardware["cpu"]: x.description.verification.get("status") for x in levels
                },
                "level": level.hardware["cpu"] if level.runs_here else None,
                "library": metadata.library,
                **entry_points["main"],
                "entry_points": entry_points,
                "state": [dataclasses.asdict(stored.spec) for stored in metadata.state],
                "weights": metadata.weights and dataclasses.asdict(metadata.weights),
                "rewrites": metadata.rewrites,
                "verification": level.description.verification,
                "quantization": metadata.quantization,
                "samples": len(metadata.samples),
                "task": metadata.task
                and {
                    "name": metadata.task.name,
                    "takes": metadata.task.takes,
                    "lacks": metadata.task.lacks,
                    "labels": metadata.task.labels,
                },
                "generation": metadata.generation
                and {
                    "context": metadata.generation.context,
                    "batch": metadata.generation.batch,
                    "prompt": "audio" if metadata.generation.speech else "text",
                    "tokenizer": metadata.tokenizer is not None,
                    "chat_template": metadata.generation.chat_template is not None,
                },
            }
        )

    def save(self, path: PathLike) -> None:
        """Write the module, and its weights file if it has one. A failure changes neither.

        A path that ends in `.so` gets a shared library, and a C header beside it. It replaces only
        an earlier module, and that module's own header and weights file.
        """
        engine = self._engine
        engine.check_weights()
        if engine.archive.metadata.library and not is_library_path(path):
            raise KilnError(f"a library cannot become {path}. Compile the model again for that.")
        saving.check_target(path, engine.archive.metadata.target)
        archive, place = saving.destined(engine.archive, path, engine.weights_destination)
        if is_library_path(path) and not archive.metadata.library:
            archive = _library_of(engine, archive, path)
        saving.write(archive, path, engine.weights, place)

    def to_device(self, array: Any) -> Any:
        """Copy an array to the module's GPU. A call with such inputs leaves its outputs there.

        `numpy.asarray` brings one back. For a CPU module this is a NumPy array.
        """
        host = to_array(array) if is_torch_tensor(array) else np.asarray(array)
        if (dtype := find_dtype(host.dtype)) is None:
            raise KilnError(f"an array of {host.dtype} cannot go to the device. Convert it first.")
        if self._engine.on_cpu:
            return aligned_copy(host)
        try:
            device = self._engine.session().device
            return DeviceArray(device, device.upload(host, []), dtype)
        except IREE_ERRORS as error:
            raise failure(error) from None

    def reset(self) -> None:
        """Put the state back to what it was when the model was compiled."""
        with self._state.lock:
            self._state.reset()

    def new_state(self) -> Module:
        """A module with fresh state of its own, which shares this one's code and weights."""
        module = Module(self._engine)
        module._text = self._text
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        engine = self._engine
        engine.check_weights()
        with self._state.lock:
            state = [self._state.array(i).copy() for i in range(len(engine.archive.metadata.state))]
        weights = None if engine.weights is None else np.asarray(engine.weights)
        content = b"".join(engine.archive.chunks())
        return _unpickle, (
            content,
            weights,
            engine.threads,
            engine.device,
            state,
            self._state.spoiled,
        )

    def __repr__(self) -> str:
        signature = self._entries["main"].signature
        inputs = ", ".join(f"{spec.name}={spec}" for spec in signature.inputs)
        return f"<torchkiln.Module({inputs}) for {self._engine.archive.metadata.target}>"


def _library_of(engine: Engine, archive: Archive, path: PathLike) -> Archive:
    try:
        from torchkiln.native.packaging import library_of
    except ModuleNotFoundError:
        raise KilnError(
            "making a library needs the compiler, and only the runtime is installed. "
            "Run `pip install .` in torchkiln's source folder."
        ) from None
    return library_of(engine, archive, path)


def _describe(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": [dataclasses.asdict(spec) for spec in signature.inputs],
        "outputs": [dataclasses.asdict(spec) for spec in signature.outputs],
        "sizes": {x.name: {"min": x.minimum, "max": x.maximum} for x in signature.symbols},
        "rules": [guard.condition for guard in signature.rules],
        "needs": [describe_guard(signature, guard) for guard in signature.rules],
        "dispatches": signature.dispatches,
    }


def _unpickle(
    content: bytes,
    weights: np.ndarray | None,
    threads: int | None,
    device: str | None,
    state: list[np.ndarray],
    spoiled: bool,
) -> Module:
    archive = from_bytes(content, "the pickled module")
    engine = engine_for(
        archive, None if weights is None else aligned_copy(weights), threads, device
    )
    return Module(engine, State(archive, state, spoiled))


def entry_of(module: Module, name: str) -> EntryPoint:
    if name not in module._entries:
        raise KilnError(
            f"the module has no entry point '{name}'. {did_you_mean(str(name), module._entries)}"
        )
    return module._entries[name]


def runner_of(module: Module, name: str) -> TaskRunner:
    task = task_of(archive := module._engine.archive, name)
    module._runner = module._runner or TaskRunner(task, archive, module._entries["main"])
    return module._runner


def generator_of(module: Module) -> TextGenerator:
    if (process := os.getpid()) not in module._generators:
        archive = module._engine.archive
        if (generation := archive.metadata.generation) is None:
            raise KilnError("this module cannot generate. Compile the model with --task generate.")
        module._text = module._text or Text(archive.tokenizer_reader(), generation)
        made = TextGenerator(generation, module._entries, module._state, module._text)
        module._generators.setdefault(process, made)
    return module._generators[process]


def engine_of(module: Module) -> Engine:
    return module._engine


def read_archive(path: PathLike) -> Archive:
    if not isinstance(path, str | os.PathLike):
        raise KilnError(f"expected the path of a .vmfb file, not a {type(path).__name__}.")
    return read_file(path)


def load(
    path: PathLike,
    threads: int | None = None,
    *,
    device: str | None = None,
    weights: PathLike | None = None,
    check_weights: bool = True,
) -> Module:
    """Load a `.vmfb` or a `.so` that torchkiln wrote. It is native code: load only what you trust.

    Args:
        threads: CPU threads for a call. By default, the physical cores that the process may use.
        device: Which device of the file's target, such as `"cuda:1"`.
        weights: Where the weights file is, if it is not beside the module.
        check_weights: False maps the weights file, and skips reading it for its checksum.
    """
    archive = read_archive(path)
    check_host(archive, str(path))
    expected, content = archive.metadata.weights, None
    if expected:
        found = weights_file.locate(path, expected) if weights is None else Path(weights)
        # A CPU reads its weights in every call, so it takes a copy that no writer can reach.
        maps = not check_weights or archive.metadata.target != "cpu"
        content = weights_file.open_file(found, expected, checksum=check_weights, maps=maps)
    elif weights is not None:
        raise KilnError(f"{path} holds its own weights, and takes no weights file.")
    return Module(engine_for(archive, content, threads, device))
