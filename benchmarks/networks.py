"""Architectures that transformers lacks, written from their papers."""

import torch
from torch import nn


def _preactivated(inputs: int, outputs: int, side: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)
    return [nn.BatchNorm2d(inputs), nn.ReLU(), convolution]


class _DenseBlock(nn.Module):
    def __init__(self, channels: int, count: int, growth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                *_preactivated(channels + i * growth, 4 * growth, 1),
                *_preactivated(4 * growth, growth, 3),
            )
            for i in range(count)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet121() -> nn.Module:
    channels, growth = 64, 32
    layers = [nn.Conv2d(3, channels, 7, 2, 3, bias=False), nn.BatchNorm2d(channels), nn.ReLU()]
    layers.append(nn.MaxPool2d(3, 2, 1))
    for position, count in enumerate((6, 12, 24, 16)):
        if position:
            layers += [*_preactivated(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        layers.append(_DenseBlock(channels, count, growth))
        channels += count * growth
    layers += [nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(channels, 1000))
