"""The inputs on which a row is farthest from the float model, with both predictions."""

import base64
import io
from collections.abc import Sequence

from bitsweep.data.images.decoding import decode, image_size
from bitsweep.data.images.image_set import Entry
from bitsweep.results.predictions import Example
from bitsweep.runtimes.runner import Runner
from bitsweep.support.tables import shortened
from bitsweep.tasks.task import Task, one_input

MOST_EXAMPLES = 4
_PICTURE_SIDE, _JPEG_QUALITY = 320, 75
_MOST_CHARACTERS = 400


def examples_of(
    task: Task, indices: Sequence[int], row: Runner, floats: Runner, batch: int
) -> list[Example]:
    """They are run again, since a task keeps no outputs."""
    inputs, examples = task.inputs, []
    names = inputs.names
    for index in indices:
        image, texts = inputs.samples.image(index), inputs.samples.texts(index)
        picture, size = _picture(image) if image else (None, None)
        arrays = inputs.batch_of([index] * batch)
        ours, theirs = (
            task.predict(one_input(inputs.model.outputs, each.run(arrays), 0), size)
            for each in (row, floats)
        )
        examples.append(
            Example(
                name=names[index],
                text="\n".join(shortened(each, _MOST_CHARACTERS) for each in texts) or None,
                picture=picture,
                size=size,
                ours=ours,
                floats=theirs,
            )
        )
    return examples


def _picture(entry: Entry) -> tuple[str, tuple[int, int]]:
    image = decode(entry).image
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return base64.b64encode(file.getvalue()).decode(), image_size(entry)
