"""Result files as a user's script sees them: plain JSON."""

import json

from bitsweep.results.record import Result


def read_result(path):
    return json.loads(path.read_text())


def write_result(path, settings, fields):
    Result(settings=settings).write(path)
    path.write_text(json.dumps(read_result(path) | fields))
