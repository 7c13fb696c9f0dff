"""A mask: an image whose pixels are class numbers."""

from pathlib import Path

import numpy as np

from bitsweep.data.images.decoding import stored_values
from bitsweep.data.images.image_set import Entry
from bitsweep.support.errors import BitsweepError

WHITE = 255
_MOST = 65535


def read_mask(file: Path, white_is_one: bool = False) -> np.ndarray:
    values = stored_values(Entry(str(file)))
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise BitsweepError(
                f"{file} holds colours, which do not tell the class numbers. Save the masks as "
                "palette or grey PNG."
            )
        values = values[..., 0]
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > _MOST:
        raise BitsweepError(f"{file} holds no class numbers from 0 to {_MOST:,}. Save it as PNG.")
    numbers = values.astype(np.int32)
    return np.where(numbers == WHITE, 1, numbers) if white_is_one else numbers
