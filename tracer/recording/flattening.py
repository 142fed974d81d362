"""Decoding a large body with the host's counters as `Counts`, for a reader that only adds them up.

Most of a history is readings of the host, each with a map of the counters that rose. Making a dict
of each, checking it and taking it apart again is half of all that a report on a week costs. The C
part goes from the packed maps straight to arrays.
"""

from array import array

from tracer.recording import bodies, runs
from tracer.recording.bodies import Body
from tracer.records import HostActivity
from tracer.records.counts import Counts

_KIND, _COLUMN = HostActivity.kind, "vmstat"


class Flattener:
    """Decodes the large bodies of one reader's inputs.

    A counter keeps its code from body to body, since columns with the same codes are quicker to
    join.
    """

    def __init__(self) -> None:
        self._names: tuple[bytes, ...] = ()

    def decode(self, packed: bytes) -> Body:
        """Decode a body, with `Counts` for the host's counters. Raises Malformed.

        The counters stay dicts if anything about them is unusual, or the C part is not built.
        """
        found = None
        if runs.NATIVE:
            found = runs.NATIVE.flatten(packed, _KIND.encode(), _COLUMN.encode(), self._names)
        if found is None:
            return bodies.decode(packed)
        rest, table_index, lengths, codes, values, names = found
        if not all(name.isascii() for name in names):
            return bodies.decode(packed)
        self._names = names
        body = bodies.decode(rest)
        body["tables"][table_index]["columns"][_COLUMN]["values"] = Counts(
            lengths=array("i", lengths),
            codes=array("i", codes),
            values=array("q", values),
            names=[name.decode() for name in names],
        )
        return body
