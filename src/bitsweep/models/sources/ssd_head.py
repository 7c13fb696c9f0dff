"""Reads the raw outputs of torchvision's SSD with its own anchors. Libraries store this name."""

from collections.abc import Sequence

import numpy as np
import torch
from torchvision import models, ops
from torchvision.models.detection.image_list import ImageList


class SsdHead:
    def __init__(self, architecture: str) -> None:
        self._detector = models.get_model(architecture, weights=None, weights_backbone=None).eval()
        self._anchors: torch.Tensor | None = None

    @torch.no_grad()
    def __call__(
        self, outputs: Sequence[np.ndarray], width: int, height: int
    ) -> tuple[np.ndarray, np.ndarray]:
        detector, shape = self._detector, (height, width)
        if self._anchors is None:
            image = torch.zeros(1, 3, *shape)
            features = list(detector.backbone(image).values())
            self._anchors = detector.anchor_generator(ImageList(image, [shape]), features)[0]
        offsets, logits = (torch.tensor(output[0]).float() for output in outputs)
        corners = detector.box_coder.decode_single(offsets, self._anchors)
        # Only each class's best candidates take part in the suppression.
        scores = logits.softmax(-1)
        best, rows = scores.topk(min(detector.topk_candidates, len(scores)), dim=0)
        scores = torch.zeros_like(scores).scatter(0, rows, best)
        return ops.clip_boxes_to_image(corners, shape).numpy(), scores.numpy()
