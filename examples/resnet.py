"""Compile a pretrained ResNet-50, run it, and compare it with eager PyTorch: `make demo`."""

import logging
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import torchkiln


def milliseconds(call: Callable[[], object]) -> float:
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=30))


def main() -> None:
    logging.disable(logging.WARNING)  # transformers imports torchao, which warns if it has no GPU.
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50"
    ).eval()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet50.vmfb")
        print("Compiling microsoft/resnet-50…")
        torchkiln.compile(model, (torch.randn(1, 3, 224, 224),)).save(path)
        module = torchkiln.load(path, threads=torch.get_num_threads())
    print(
        f"{module.info['rewrites']['fold-batch-norm']} batch norms folded, "
        f"{module.info['dispatches']} dispatches"
    )

    image = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        ours, eager = module(image)["logits"], model(image).logits
        print(f"Largest difference from eager: {(ours - eager).abs().max():.1e}")
        print(f"Top class: {int(ours.argmax())}, and eager's is {int(eager.argmax())}")
        ours_ms, eager_ms = milliseconds(lambda: module(image)), milliseconds(lambda: model(image))
    print(f"torchkiln {ours_ms:.1f} ms, eager {eager_ms:.1f} ms: {eager_ms / ours_ms:.1f}× as fast")


if __name__ == "__main__":
    main()
