"""A classifier of one or two sentences."""

from bitsweep.data.sentences.settings import TextOptions
from bitsweep.results.model import ModelInfo
from bitsweep.tasks.classification.task import Classification
from bitsweep.tasks.metric import HitRate

ACCURACY = HitRate("accuracy", "accuracy", "%")


class TextClassification(Classification):
    name, Options = "text-classification", TextOptions
    metrics, searched = (ACCURACY,), ACCURACY

    @staticmethod
    def fits(model: ModelInfo) -> bool:
        return False
