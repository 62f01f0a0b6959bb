"""Whole greedy generations by pretrained encoder-decoders: a prompt in, token ids out."""

from pathlib import Path
from typing import Any

import numpy as np

ENGINE_NAMES = ("kiln-generate", "ctranslate2", "eager")
NEW_TOKENS = 48
_TEXT = (
    "summarize: The committee met on Tuesday to discuss the new bridge over the river. Engineers "
    "said that the old one could no longer carry lorries, and that repairs would cost more than a "
    "replacement. Work is to begin in the spring, and a ferry will run until it is finished."
)


def _pretrained(name: str, kind: str) -> Any:
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, dtype="float32")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    vars(model.generation_config).update(lengths, num_beams=1)
    return model


def text_to_text(name: str) -> tuple[Any, Any, tuple[Any, ...]]:
    """What eager runs, the model, and the inputs. The first input is the prompt."""
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(name)(_TEXT, return_tensors="pt").input_ids
    model = _pretrained(name, "AutoModelForSeq2SeqLM")
    return lambda model, ids: model.generate(ids)[0, 1:], model, (ids,)


def speech_to_text(name: str) -> tuple[Any, Any, tuple[Any, ...]]:
    """The peers are handed the log-mel frames, and CTranslate2 the language. We compute both."""
    import torch
    import transformers

    model = _pretrained(name, "AutoModelForSpeechSeq2Seq")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    seconds = torch.arange(extractor.n_samples) / extractor.sampling_rate
    samples = (900 * seconds + 40 * (5 * seconds).sin()).sin() * (3 * seconds).sin() / 4
    heard = extractor(samples.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt")
    config, frames = model.generation_config, heard.input_features
    opening = [config.decoder_start_token_id, int(model.detect_language(frames))]
    opening += [config.task_to_id["transcribe"], config.no_timestamps_token_id]
    inputs = (samples, frames, torch.tensor(opening))
    return lambda model, _samples, frames, _opening: model.generate(frames)[0], model, inputs


def build_kiln(workload: Any, path: Path) -> None:
    import torchkiln

    torchkiln.compile(workload.model.inner, task="generate", samples=False).save(path)


def load_kiln(job: Any, path: Path) -> Any:
    import torchkiln

    module = torchkiln.load(path, threads=job.threads)

    def run(prompt: np.ndarray, *_: np.ndarray) -> np.ndarray:
        module.reset()  # Otherwise it would keep what it encoded the last time.
        return np.array(module.generate(prompt).tokens)

    return run


def build_ctranslate2(workload: Any, path: Path) -> None:
    import ctranslate2

    converter = ctranslate2.converters.TransformersConverter(workload.model.inner.name_or_path)
    converter.convert(str(path), quantization="float32")


def load_ctranslate2(job: Any, path: Path) -> Any:
    import json

    import ctranslate2

    options = {"compute_type": "float32", "intra_threads": job.threads}
    if len(job.inputs) > 1:
        whisper = ctranslate2.models.Whisper(str(path), **options)
        end = json.loads((path / "vocabulary.json").read_text("utf-8")).index("<|endoftext|>")

        def transcribe(_samples: np.ndarray, frames: np.ndarray, opening: np.ndarray) -> np.ndarray:
            (result,) = whisper.generate(
                ctranslate2.StorageView.from_array(frames),
                [opening.tolist()],
                beam_size=1,
                max_length=2 * NEW_TOKENS,  # It writes at most half.
                suppress_tokens=[-1, end],
            )
            return np.array(result.sequences_ids[0])

        return transcribe
    translator = ctranslate2.Translator(str(path), **options)
    words = json.loads((path / "shared_vocabulary.json").read_text("utf-8"))
    numbers = {word: number for number, word in enumerate(words)}
    lengths = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS}

    def translate(ids: np.ndarray) -> np.ndarray:
        source = [[words[number] for number in ids[0]]]
        (result,) = translator.translate_batch(source, beam_size=1, **lengths)
        return np.array([numbers[word] for word in result.hypotheses[0]])

    return translate
