"""Stream SmolLM2's answer to a question. Only the first run, which compiles, needs torch."""

import sys
from pathlib import Path

import torchkiln

if not Path("chat.vmfb").exists():
    torchkiln.compile("hf:HuggingFaceTB/SmolLM2-135M-Instruct", task="generate").save("chat.vmfb")
question = " ".join(sys.argv[1:]) or "Why is the sky blue?"
for piece in torchkiln.load("chat.vmfb").generate([{"role": "user", "content": question}], 200):
    print(piece, end="", flush=True)
print()
