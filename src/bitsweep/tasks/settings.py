"""The key `report`: how much accuracy a row may lose."""

from typing import Annotated

from pydantic import Field

from bitsweep.support.settings import Finite, Seconds, Settings


class Limits(Settings):
    """A row is accurate enough if it keeps `accuracy_limit` of the float model's score."""

    accuracy_limit: Annotated[Seconds, Field(le=1)] = 0.99
    least_snr_db: Finite = 20
