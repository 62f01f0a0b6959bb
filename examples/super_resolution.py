"""Train a small ESPCN to double an image's size, and compile it for any height and width."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torchkiln


def pictures(count: int, height: int, width: int) -> torch.Tensor:
    """Random blobs with sharp edges."""
    noise = torch.randn(count, 1, height // 8 + 1, width // 8 + 1)
    return F.interpolate(noise, (height, width), mode="bicubic").mul(6).sigmoid()


def decibels(image: torch.Tensor, truth: torch.Tensor) -> float:
    return -10 * F.mse_loss(image, truth).log10().item()


def main() -> None:
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.Conv2d(32, 16, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(16, 4, 3, padding=1), nn.PixelShuffle(2))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(300):
        truth = pictures(4, 32, 32)
        optimizer.zero_grad()
        F.mse_loss(model(F.avg_pool2d(truth, 2)), truth).backward()
        optimizer.step()

    any_size = {2: Dim("height", min=1), 3: Dim("width", min=1)}
    upscale = torchkiln.compile(model.eval(), (pictures(1, 64, 64),), dynamic_shapes=(any_size,))
    print(
        f"{upscale.info['dispatches']} dispatches: the last convolution stores through the shuffle"
    )
    for height, width in ((90, 120), (360, 202)):
        truth = pictures(1, height, width)
        small = F.avg_pool2d(truth, 2)
        bilinear = F.interpolate(small, scale_factor=2, mode="bilinear")
        print(
            f"{height}×{width}: {decibels(upscale(small), truth):.1f} dB, bilinear "
            f"{decibels(bilinear, truth):.1f} dB"
        )


if __name__ == "__main__":
    main()
