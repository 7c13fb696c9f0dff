"""Benchmark families that no library has. Files under config/model/ name them by `_target_`."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn


def tiny_yolov2(classes: int = 20, anchors: int = 5) -> nn.Module:
    """Redmon and Farhadi's detector, up to its grid of raw predictions."""
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(pairwise((3, 16, 32, 64, 128, 256, 512, 1024, 1024))):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)]
        layers += [nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1)]
        if index < 5:
            layers.append(nn.MaxPool2d(2))
        elif index == 5:
            # The last pooling keeps the size, and repeating the edge leaves its maxima as they are.
            layers += [nn.ReplicationPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)]
    return nn.Sequential(*layers, nn.Conv2d(1024, anchors * (5 + classes), 1))


class _ImprovedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.PReLU(outputs),
            nn.Conv2d(outputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


def iresnet(depths: Sequence[int] = (2, 2, 2, 2), features: int = 512) -> nn.Module:
    """The network of ArcFace (Deng et al.): a 112x112 face to its embedding."""
    layers = [nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64)]
    for (inputs, outputs), depth in zip(pairwise((64, 64, 128, 256, 512)), depths, strict=True):
        layers.append(_ImprovedResidual(inputs, outputs, 2))
        layers += [_ImprovedResidual(outputs, outputs, 1) for _ in range(depth - 1)]
    head = nn.BatchNorm2d(512), nn.Flatten(), nn.Linear(512 * 7 * 7, features)
    return nn.Sequential(*layers, *head, nn.BatchNorm1d(features))


def espcn(scale: int = 3) -> nn.Module:
    """Sub-pixel super-resolution (Shi et al.) of an image's brightness."""
    layers: list[nn.Module] = []
    for inputs, outputs, size in ((1, 64, 5), (64, 64, 3), (64, 32, 3)):
        layers += [nn.Conv2d(inputs, outputs, size, padding=size // 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(32, scale**2, 3, padding=1), nn.PixelShuffle(scale))


class SequenceLstm(nn.Module):
    """torch's LSTM, giving its output at every step."""

    def __init__(self, inputs: int = 256, hidden: int = 512, layers: int = 2) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, hidden, layers, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(x)[0]
