"""The tree of tracks: host, process, GPU, and the rows that hold events.

Processes are plain groups and not Perfetto's own kind, which it would merge across hosts by pid.
A track's id is a hash of its place in the tree, so forgetting one only costs describing it again.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Hashable
from itertools import count

from tracer.export.perfetto.packets import Packets

MAX_TRACKS = 50_000
MAX_LANES = 1024  # of one row

# Rows go from top to bottom in this order, by their first word. Others follow them, and the end
# of the trace comes last.
_FIRST_WORDS = (
    *("Lost", "Incidents", "Resets", "Marks", "Stopped", "Stalls", "Queue", "Copies", "Page"),
    *("Migrations", "Evictions", "Unmaps", "GPU", "Thread"),
)
_ORDER = {word: place - len(_FIRST_WORDS) for place, word in enumerate(_FIRST_WORDS)} | {"End": 1}
_ABOVE_ALL_LANES = 1 << 63  # lanes are numbered from 1, which keeps each event's packet short


def place_id(*place: object) -> int:
    """Return a 64-bit id that is the same for the same arguments, and is no lane's."""
    digest = hashlib.blake2b(ascii(place).encode(), digest_size=8).digest()
    return int.from_bytes(digest) | _ABOVE_ALL_LANES


def _order(name: str) -> int:
    return _ORDER.get(name.partition(" ")[0], 0)


class Row:
    """Tracks of one name, which the UI shows as one.

    Perfetto pairs begins and ends as a stack, so slices that overlap each need a lane.
    """

    __slots__ = ("_ends", "_lanes", "_name", "_parent", "_tree")

    def __init__(self, tree: "Tree", parent: int, name: str) -> None:
        self._tree = tree
        self._parent = parent
        self._name = name
        self._ends: list[int] = []  # when each lane becomes free, in order
        self._lanes: list[int] = []

    def lane(self, start: int, end: int) -> int:
        """Return the track for a slice.

        Spans arrive as they end. Taking the lane that was freed last leaves the long-idle ones
        for a long span that is still to come.
        """
        ends, lanes = self._ends, self._lanes
        if ends and ends[-1] <= start:
            ends[-1] = end
            return lanes[-1]
        free = bisect_right(ends, start) - 1
        if free >= 0:
            del ends[free]
            lane = lanes.pop(free)
        else:
            lane = self._tree.new_lane(self._parent, self._name)
            if len(ends) >= MAX_LANES:
                del ends[-1], lanes[-1]
        place = bisect_right(ends, end)
        ends.insert(place, end)
        lanes.insert(place, lane)
        return lane


class Tree:
    """Describes each track when it is first used."""

    def __init__(self, packets: Packets) -> None:
        self._packets = packets
        self._lane_ids = count(1)
        self._lanes = 0
        self._rows: dict[tuple[int, str], Row] = {}
        self._tracks: dict[Hashable, int] = {}

    def checkpoint(self) -> None:
        """Empty the tables if they are full. Rows from before must not be used again."""
        if len(self._tracks) + self._lanes > MAX_TRACKS:
            self._rows.clear()
            self._tracks.clear()
            self._lanes = 0

    def track(
        self, parent: int | None, name: str, *, key: Hashable = None, unit: str | None = None
    ) -> int:
        """Return a group or, with a `unit`, a counter. A `key` tells apart those of one name."""
        place = parent, name if key is None else key, unit is None
        if place not in self._tracks:
            uuid = self._tracks[place] = place_id(*place)
            order = _order(name) if key is None else 0
            self._packets.track(uuid, parent, name, order=order, unit=unit)
        return self._tracks[place]

    def row(self, parent: int, name: str) -> Row:
        """Return the row of this name in a group."""
        if (parent, name) not in self._rows:
            self._rows[parent, name] = Row(self, parent, name)
        return self._rows[parent, name]

    def new_lane(self, parent: int, name: str) -> int:
        """Describe another track for a row, and return it."""
        self._lanes += 1
        uuid = next(self._lane_ids)
        self._packets.track(uuid, parent, name, order=_order(name))
        return uuid
