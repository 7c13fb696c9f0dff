"""The key `tuning`."""

from typing import Literal

from pydantic import Field

from bitsweep.support.settings import Seconds, Settings, Several, Whole


class Tuning(Settings):
    """`records` names files or folders of further records, which are only read."""

    seconds: Seconds
    trials: Whole
    searches: Several[Literal["generators", "metaschedule"]] = Field(("generators",), min_length=1)
    records: Several[str] = ()
