"""row.json: what a finished row was made from, so that a later sweep can tell if it still holds."""

from bitsweep.results.record import Result
from bitsweep.results.summary import RowName


class Provenance(Result):
    """`key` is a hash of the settings, code and hardware of all the row's steps."""

    row: RowName
    key: str
