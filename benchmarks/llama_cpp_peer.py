"""llama.cpp, which `pip install llama-cpp-python sentencepiece` builds for this CPU.

`LLAMA_CPP_SOURCE` names a copy of its source, for the script that converts a checkpoint.
"""

import ctypes
import importlib
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

TYPES = ("F32", "Q4_0", "IQ4_NL", "Q4_K_M")
_CONTEXT = 1024  # Tokens for each text.


def _file_of(llama: Any, kind: str, model: Any, folder: Path) -> Path:
    floats, file = folder / "F32.gguf", folder / f"{kind}.gguf"
    if not floats.exists():
        model.save_pretrained(source := folder / "checkpoint")
        transformers.AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained(source)
        script = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
        command = [sys.executable, script, source, "--outtype", "f32", "--outfile", floats]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    if not file.exists():
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama.llama_model_quantize(bytes(floats), bytes(file), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp cannot make {file}")
    return file


def starter(kind: str, threads: int, model: Any, place: Path, texts: int) -> Callable[[], Any]:
    llama = importlib.import_module("llama_cpp")
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    llama.llama_backend_init()
    file = _file_of(llama, kind, model, place.parent)
    loaded = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = _CONTEXT * texts
    settings.n_seq_max, settings.n_threads, settings.n_threads_batch = texts, threads, threads
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context = llama.llama_init_from_model(loaded, settings)
    batch, shape = llama.llama_batch_init(settings.n_batch, 0, 1), (model.config.vocab_size,)
    lengths = [0] * texts

    def read(tokens: list[list[int]]) -> Sequence[np.ndarray]:
        at, lasts = 0, []
        for text, more in enumerate(tokens):
            for token in more:
                batch.token[at], batch.pos[at], batch.logits[at] = token, lengths[text], False
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, text
                at, lengths[text] = at + 1, lengths[text] + 1
            batch.logits[at - 1], batch.n_tokens = True, at
            lasts.append(at - 1)
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama.cpp cannot decode")
        return [np.ctypeslib.as_array(llama.llama_get_logits_ith(context, x), shape) for x in lasts]

    def start() -> Any:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        lengths[:] = [0] * texts
        return read

    return start
