"""Stream greedy text from SmolLM2. Only the first run, which compiles, needs torch.

python examples/generate.py "Why is the sky blue?"
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import torchkiln

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def compile_decoder(model: Any, capacity: int = 1024, **options: Any) -> torchkiln.Module:
    """`main` reads a prompt and `decode` one more token. They share weights and a KV cache."""
    import torch
    from torch.export import Dim

    config = model.config
    # One spare slot: export would give a slice of the whole cache other strides.
    shape = (1, config.num_key_value_heads, capacity + 1, config.head_dim)

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            for name in (
                f"{kind}{layer}" for layer in range(config.num_hidden_layers) for kind in "kv"
            ):
                self.register_buffer(name, torch.zeros(shape, dtype=model.dtype), persistent=False)

        def forward(self, tokens: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
            """`seen` counts from 0 over the whole text so far, which ends with `tokens`."""
            positions = seen[seen.size(0) - tokens.size(1) :]
            mask = (seen <= positions[:, None])[None, None]
            cache = Cache(self, positions, seen.size(0))
            hidden = self.model.model(tokens, mask, positions[None], cache).last_hidden_state
            return self.model.lm_head(hidden[0, -1])

    class Cache:
        def __init__(self, buffers: torch.nn.Module, positions: torch.Tensor, length: int) -> None:
            self.buffers, self.positions, self.length = buffers, positions, length

        def update(
            self, key: torch.Tensor, value: torch.Tensor, layer: int, **_: Any
        ) -> list[torch.Tensor]:
            caches = (getattr(self.buffers, f"{kind}{layer}") for kind in "kv")
            written = (
                cache.index_copy_(2, self.positions, new)
                for cache, new in zip(caches, (key, value))
            )
            return [cache[:, :, : self.length] for cache in written]

    decoder, tokens = Decoder().eval(), torch.randint(config.vocab_size, (1, 8))
    prompt, text = Dim("prompt", min=1, max=capacity), Dim("text", min=1, max=capacity)
    decode = (decoder, (tokens[:, :1], torch.arange(9)), None, (None, {0: text}))
    shapes = ({1: prompt}, {0: prompt})
    return torchkiln.compile(
        decoder, (tokens, torch.arange(8)), None, shapes, entry_points={"decode": decode}, **options
    )


def generate(module: torchkiln.Module, prompt: Sequence[int], count: int) -> Iterator[int]:
    """Raises KilnError when the cache is full."""
    logits = module(np.array([prompt]), np.arange(len(prompt)))
    for length in range(len(prompt) + 1, len(prompt) + count + 1):
        yield (token := int(logits.argmax()))
        if length < len(prompt) + count:
            logits = module["decode"](np.array([[token]]), np.arange(length))


def main() -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--module", type=Path, default=Path("smollm2.vmfb"))
    options = parser.parse_args()
    if not options.module.exists():
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
        compile_decoder(model, weights=f"{options.module.stem}.safetensors").save(options.module)

    tokenizer, stream = (
        Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")),
        DecodeStream(),
    )
    prompt = tokenizer.encode(
        f"<|im_start|>user\n{options.question}<|im_end|>\n<|im_start|>assistant\n"
    )
    try:
        for token in generate(torchkiln.load(options.module), prompt.ids, options.tokens):
            if token == tokenizer.token_to_id("<|im_end|>"):
                break
            print(stream.step(tokenizer, token) or "", end="", flush=True)
    except torchkiln.KilnError as error:
        raise SystemExit(f"\nThe cache is full: {error}") from None
    print()


if __name__ == "__main__":
    main()
