"""Whether a model's outputs may be compared with ImageNet's labels."""

import re
from collections.abc import Sequence

from bitsweep.data.images.classes import class_indices, class_names
from bitsweep.results.model import IMAGENET_CLASSES, ModelInfo
from bitsweep.results.preprocessing import Preprocessing

_OUTPUTS = (1000, 1001, 1008)
_PLACEHOLDER = re.compile(r"(label|class)?[_ ]?\d+", re.IGNORECASE)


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
    if _names_other_classes(model.class_names[model.first_class(preprocessing) :]):
        return f"its classes are not named as ImageNet's. {fix}"
    return None


def _names_other_classes(names: Sequence[str]) -> bool:
    """Lists word a class in many ways, so one common word is enough, for half of the classes."""
    if all(map(_PLACEHOLDER.fullmatch, names)):
        return False

    def words(name: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", name.lower()))

    rows = zip(names, class_indices(), class_names(), strict=False)
    alike = sum(bool(words(name) & {wnid, *words(lemma)}) for name, wnid, lemma in rows)
    return alike < len(names) / 2
