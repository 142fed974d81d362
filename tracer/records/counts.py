"""A column of `dict[str, int]`, flattened into packed arrays.

In this form it is cheap to send to another process and to add up. A `Table` can hold one in place
of the list of dicts, and turns it back for whoever asks for records or values.
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

import attrs

_MAX_VALUE = 2**63 - 1


@attrs.frozen
class Counts:
    """`lengths` has how many items each dict has. An item is a code into `names`, and a value."""

    lengths: "array[int]"
    codes: "array[int]"
    values: "array[int]"
    names: list[str]

    @classmethod
    def of(cls, dicts: Sequence[dict[str, int]], names: Sequence[str] = ()) -> Self:
        """Flatten dicts. A value past 63 bits becomes the greatest that fits.

        Columns that begin with the same `names` are quicker to join.
        """
        codes: defaultdict[str, int] = defaultdict(itertools.count(len(names)).__next__)
        codes.update(zip(names, itertools.count()))
        keys = array("i", list(map(codes.__getitem__, itertools.chain.from_iterable(dicts))))
        values = list(itertools.chain.from_iterable(map(dict.values, dicts)))
        try:
            packed = array("q", values)
        except OverflowError:
            packed = array("q", [min(value, _MAX_VALUE) for value in values])
        return cls(array("i", list(map(len, dicts))), keys, packed, list(codes))

    def dicts(self) -> list[dict[str, int]]:
        """Undo `of`."""
        items = zip(map(self.names.__getitem__, self.codes), self.values, strict=True)
        return [dict(itertools.islice(items, length)) for length in self.lengths]

    def slice(self, start: int, stop: int) -> "Counts":
        """Keep the dicts from `start` up to, but not including, `stop`."""
        if start == 0 and stop >= len(self.lengths):
            return self
        first = sum(self.lengths[:start])
        last = first + sum(self.lengths[start:stop])
        codes, values = self.codes[first:last], self.values[first:last]
        return Counts(self.lengths[start:stop], codes, values, self.names)

    @classmethod
    def join(cls, parts: Sequence["Counts"]) -> Self:
        """Make one column of several."""
        lengths, codes, values = array("i"), array("i"), array("q")
        names: dict[str, int] = {}
        for part in parts:
            lengths += part.lengths
            values += part.values
            new_codes = [names.setdefault(name, len(names)) for name in part.names]
            if new_codes == list(range(len(new_codes))):
                codes += part.codes
            else:
                codes.fromlist(list(map(new_codes.__getitem__, part.codes)))
        return cls(lengths, codes, values, list(names))

    def size_bytes(self) -> int:
        """Return about how much it holds."""
        return sum(part.itemsize * len(part) for part in (self.lengths, self.codes, self.values))
