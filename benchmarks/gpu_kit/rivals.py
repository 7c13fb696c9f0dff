"""torch with cuDNN, channels last, each run as one CUDA graph. Its weights are random too."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

Timer = Callable[[], float]
"""Runs once, and gives the seconds by the GPU's clock."""
_COPIED_BYTES = 2**31


def graphed(run: Callable[[], object]) -> Timer:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(3):
                run()
        stream.synchronize()
        with torch.cuda.graph(graph):
            run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds(_keeps_its_tensors: object = run) -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return seconds


def bytes_per_second() -> float:
    """Read and written, in a copy far larger than the caches."""
    source = torch.rand(_COPIED_BYTES // 4, device="cuda")
    copy = graphed(partial(torch.empty_like(source).copy_, source))
    return 2 * _COPIED_BYTES / min(copy() for _ in range(10))


def _fused(network: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    """Batch norm is folded, and cuDNN adds the bias and the residual and applies ReLU."""

    @cache
    def folded(conv: nn.Conv2d, norm: nn.Module) -> nn.Conv2d:
        return nn.utils.fuse_conv_bn_eval(conv, norm).to(memory_format=torch.channels_last)

    def layer(conv: nn.Conv2d, norm: nn.Module, x: Tensor, other: Tensor | None = None) -> Tensor:
        own = folded(conv, norm)
        rest = own.bias, own.stride, own.padding, own.dilation, 1
        if other is None:
            return torch.cudnn_convolution_relu(x, own.weight, *rest)
        return torch.cudnn_convolution_add_relu(x, own.weight, other, 1, *rest)

    def block(own: nn.Module, x: Tensor) -> Tensor:
        skipped = x
        if own.downsample:
            # Its bias belongs in the last layer's, where it costs nothing.
            conv = folded(*own.downsample)
            skipped = functional.conv2d(x, conv.weight, None, conv.stride)
        y = layer(own.conv1, own.bn1, x)
        if hasattr(own, "conv3"):
            return layer(own.conv3, own.bn3, layer(own.conv2, own.bn2, y), skipped)
        return layer(own.conv2, own.bn2, y, skipped)

    def run() -> Tensor:
        y = network.maxpool(layer(network.conv1, network.bn1, x))
        for each in (*network.layer1, *network.layer2, *network.layer3, *network.layer4):
            y = block(each, y)
        return network.fc(network.avgpool(y).flatten(1))

    return run


@cache
def resnet(name: str, batch: int, precision: str) -> dict[str, Timer]:
    # TF32 would give torch's fp32 fewer digits than ours.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}.get(precision, torch.float16)
    where = {"device": "cuda", "dtype": dtype, "memory_format": torch.channels_last}
    network = torchvision.models.get_model(name).eval().to(**where)
    x = torch.randn(batch, 3, 224, 224).to(**where)
    timers = {"torch": graphed(partial(network, x))}
    if dtype != torch.bfloat16:
        timers["torch-fused"] = graphed(_fused(network, x))
    return timers


@cache
def decoder(layers: int, heads: int, width: int, vocabulary: int, position: int) -> Timer:
    """One step of GPT-2 in fp16, after so many tokens."""
    where = {"device": "cuda", "dtype": torch.float16}
    sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    blocks = [[nn.Linear(*each, **where) for each in sizes] for _ in range(layers)]
    norm, head = nn.LayerNorm(width, **where), nn.Linear(width, vocabulary, **where)
    caches = torch.randn(layers, 2, 1, heads, position + 1, width // heads, **where)
    embedded = torch.randn(1, width, **where)

    def step() -> Tensor:
        x = embedded
        for (project, mix, widen, narrow), own in zip(blocks, caches, strict=True):
            parts = project(norm(x)).view(3, 1, heads, 1, -1)
            own[..., -1:, :] = parts[1:]
            x = x + mix(functional.scaled_dot_product_attention(parts[0], *own).view(1, width))
            x = x + narrow(functional.gelu(widen(norm(x)), approximate="tanh"))
        return head(norm(x))

    return graphed(step)
