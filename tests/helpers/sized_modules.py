"""Small modules that do something else at some sizes."""

import torch


def _flip(x, is_flipped):
    return -x if is_flipped else x


BEHAVIOURS = {
    "keeps the last 150": lambda x: x[:, -150:] if x.shape[1] > 150 else x,
    "flips at 77": lambda x: _flip(x, x.shape[1] == 77),
    "flips behind an equal branch": lambda x: _flip(x, x.shape[1] > 200 and x.shape[1] == 333),
    "works in chunks": lambda x: torch.cat(x.split(150, 1), 1) if x.shape[1] > 150 else x,
    "flips batch 7": lambda x: _flip(x, x.shape[0] == 7),
    "flips past batch 300": lambda x: _flip(x, x.shape[0] > 300),
    "flips single samples": lambda x: _flip(x, x.shape[0] == 1),
    "flips past 1000 tokens": lambda x: _flip(x, x.shape[0] * x.shape[1] > 1000),
    "sums over time": lambda x: x.cumsum(0),
    "does nothing": lambda x: x,
}


class Net(torch.nn.Module):
    def __init__(self, behaviour):
        super().__init__()
        self.behaviour = BEHAVIOURS[behaviour]

    def forward(self, x):
        return self.behaviour(x) * 2


class Table(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.positions = torch.nn.Embedding(rows, 16)

    def forward(self, x):
        return x + self.positions(torch.arange(x.shape[1]))
