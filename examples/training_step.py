"""Compile a whole training step, backward pass included. The parameters are inputs."""

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import torchkiln

Parameters = dict[str, torch.Tensor]


def step(
    parameters: Parameters, x: torch.Tensor, target: torch.Tensor
) -> tuple[Parameters, torch.Tensor]:
    leaves = {name: value.detach().requires_grad_() for name, value in parameters.items()}
    hidden = F.rms_norm(F.linear(x, leaves["first"]), (64,), leaves["scale"])
    loss = F.mse_loss(F.linear(F.silu(hidden), leaves["second"]), target)
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    updated = {name: parameters[name] - 0.3 * gradient for name, gradient in zip(leaves, gradients)}
    return updated, loss.detach()


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(256, 16)
    target = (x @ torch.randn(16, 4) / 4).tanh()
    ours = eager = {
        "first": torch.randn(64, 16) / 4,
        "scale": torch.ones(64),
        "second": torch.randn(4, 64) / 8,
    }

    # Tracing runs autograd once, and leaves one graph of forward, backward and update.
    compiled = torchkiln.compile(make_fx(step)(ours, x, target), (ours, x, target))
    for number in range(101):
        ours, our_loss = compiled(ours, x, target)
        eager, eager_loss = step(eager, x, target)
        if number % 20 == 0:
            print(f"step {number:3}: loss {our_loss:.5f}, eager {eager_loss:.5f}")


if __name__ == "__main__":
    main()
