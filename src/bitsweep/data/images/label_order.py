"""Whether a model's outputs may be compared with ImageNet's labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from bitsweep.data.class_names import are_placeholders
from bitsweep.data.images.classes import class_indices, class_names
from bitsweep.results.model import IMAGENET_CLASSES, ModelInfo
from bitsweep.results.preprocessing import Preprocessing

_OUTPUTS = (1000, 1001, 1008)


def why_no_top1(model: ModelInfo, preprocessing: Preprocessing) -> str | None:
    is_trained = model.takes_images and not model.has_random_weights
    if not is_trained or model.classes not in _OUTPUTS:
        return "it is no trained ImageNet classifier"
    if preprocessing.first_class is not None:
        return None
    fix = "If they are in the order of ImageNet's wnids, set preprocessing.first_class"
    # TensorFlow's first Inception graphs have 1008 outputs, in the order of the devkit's ids.
    if model.classes not in (IMAGENET_CLASSES, IMAGENET_CLASSES + 1):
        return f"the order of its {model.classes} classes is not known. {fix}"
    if are_placeholders(model.class_names):
        return None
    if reordered_outputs(model, preprocessing):
        return "its classes are ImageNet's in another order, which needs ImageNet's labels"
    if _names_other_classes(model.class_names[model.first_class(preprocessing) :]):
        return f"its classes are not named as ImageNet's. {fix}"
    return None


def reordered_outputs(model: ModelInfo, preprocessing: Preprocessing) -> dict[int, int]:
    """The output of each ImageNet index, if the model names those classes in another order."""
    is_named = len(model.class_names) == model.classes and model.is_imagenet_classifier
    if not is_named or preprocessing.first_class is not None:
        return {}
    return _reordered(model.class_names, model.first_class(preprocessing))


@lru_cache(4)
def _reordered(names: tuple[str, ...], first: int) -> dict[int, int]:
    meanings: dict[str, set[int]] = defaultdict(set)
    for index, (wnid, lemma) in enumerate(zip(class_indices(), class_names(), strict=True)):
        for name in (wnid, lemma, *lemma.split(",")):
            meanings[" ".join(_words(name))].add(index)
    found = [meanings.get(" ".join(_words(name)), set()) for name in names]
    certain = {min(indices): output for output, indices in enumerate(found) if len(indices) == 1}
    moved = {index: output - first for index, output in certain.items() if output - first != index}
    # A list that words one class oddly may hit on another's name, but moves none in its place.
    if 2 * len(certain) < len(names) or moved.keys().isdisjoint(moved.values()):
        return {}
    if 2 * len(moved) > len(certain):
        return certain
    unmoved = set(range(IMAGENET_CLASSES)) - {*moved, *moved.values()}
    return {index: index + first for index in unmoved} | certain


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _names_other_classes(names: Sequence[str]) -> bool:
    """Lists word a class in many ways, so one common word is enough, for half of the classes."""
    rows = zip(names, class_indices(), class_names(), strict=False)
    alike = sum(bool({*_words(name)} & {wnid, *_words(lemma)}) for name, wnid, lemma in rows)
    return alike < len(names) / 2
