"""The tree of tracks: host, process, GPU, and the rows that hold events.

Processes are plain groups and not Perfetto's own kind, which it would merge across hosts by pid.
A track's id is a hash of its place in the tree, so forgetting one only costs describing it again.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Hashable
from itertools import count

from tracer.export.perfetto.packets import Packets
from tracer.records import Process
from tracer.records.batch import Batch
from tracer.records.header import Header

MAX_TRACKS = 50_000
MAX_LANES = 1024
MAX_PROCESSES = 200_000  # any more are called by their pid alone
MAX_PROCESS_NAME = 64
MAX_NAMES_OF_PID = 3

# Rows go from top to bottom in this order, by their first word. Others follow them.
_ORDER = (
    *("Lost", "Resets", "Stalls", "Queue", "Copies", "Page", "Migrations", "Evictions"),
    *("Unmaps", "GPU", "Thread"),
)
_RANKS = {word: rank for rank, word in enumerate(_ORDER, -len(_ORDER))} | {"End": 1}


def _rank(name: str) -> int:
    return _RANKS.get(name.partition(" ")[0], 0)


def _hash(*place: object) -> int:
    digest = hashlib.blake2b(ascii(place).encode(), digest_size=8).digest()
    return int.from_bytes(digest) | 1 << 63  # above every lane's


class Row:
    """Tracks of one name, which the UI shows as one.

    Perfetto pairs begins and ends as a stack, so slices that overlap each need a lane.
    """

    __slots__ = ("_ends", "_lanes", "_name", "_parent", "_tree")

    def __init__(self, tree: "Tree", parent: int, name: str) -> None:
        self._tree, self._parent, self._name = tree, parent, name
        self._ends: list[int] = []  # when each lane becomes free, in order
        self._lanes: list[int] = []

    def lane(self, start: int, end: int) -> int:
        """The track for a slice.

        Spans arrive as they end. Taking the lane that was freed last leaves the long-idle ones
        for a long span that is still to come.
        """
        ends, lanes = self._ends, self._lanes
        free = bisect_right(ends, start) - 1
        if free < 0:
            lane = self._tree.new_lane(self._parent, self._name)
            if len(ends) >= MAX_LANES:
                del ends[-1], lanes[-1]
        elif free == len(ends) - 1:
            ends[free] = end
            return lanes[free]
        else:
            del ends[free]
            lane = lanes.pop(free)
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
        """Bound the tables. Rows made before are void."""
        if len(self._tracks) + self._lanes > MAX_TRACKS:
            self._rows.clear()
            self._tracks.clear()
            self._lanes = 0

    def track(
        self, parent: int | None, name: str, *, key: Hashable = None, unit: str | None = None
    ) -> int:
        """A group or, with a `unit`, a counter. `key` stands for the name in telling them apart."""
        place = parent, name if key is None else key, unit is None
        if place not in self._tracks:
            self._tracks[place] = uuid = _hash(*place)
            rank = _rank(name) if key is None else 0
            self._packets.track(uuid, parent, name, rank=rank, unit=unit)
        return self._tracks[place]

    def row(self, parent: int, name: str) -> Row:
        if (parent, name) not in self._rows:
            self._rows[parent, name] = Row(self, parent, name)
        return self._rows[parent, name]

    def new_lane(self, parent: int, name: str) -> int:
        self._lanes += 1
        self._packets.track(uuid := next(self._lane_ids), parent, name, rank=_rank(name))
        return uuid


class Names:
    """What each pid was called: several things, if it was reused or ran another program.

    Perfetto keeps a track's first name, and a process is often described only after its first
    events. So whoever can read the batches twice lets this `learn` from all of them first.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[str | None, int], tuple[str, ...]] = {}

    def learn(self, batch: Batch) -> None:
        for process in batch.records(Process):
            key = batch.header.trace_id, process.pid
            known = self._names.get(key, ())
            if process.name and (known or len(self._names) < MAX_PROCESSES):
                names = dict.fromkeys([*known, process.name[:MAX_PROCESS_NAME]])
                self._names[key] = tuple(names)[-MAX_NAMES_OF_PID:]

    def title(self, header: Header, pid: int) -> str:
        return f"{' / '.join(self._names.get((header.trace_id, pid), ['Process']))} {pid}"


class Places:
    """One trace's groups. `number` tells its processes from those of other traces."""

    def __init__(self, tree: Tree, header: Header, names: Names, number: int) -> None:
        self.number = number
        self._tree, self._header, self._names = tree, header, names
        self._gpu_names = {gpu.gpu_id: gpu.name for gpu in header.gpus}
        self._host = (header.host or "Unknown host") + (" (simulated)" if header.simulated else "")

    def host(self) -> int:
        return self._tree.track(None, self._host, key=self._host)

    def group(self, pid: int | None, gpu_id: int | None = None) -> int:
        """The group of a process, of a GPU, of that process on that GPU, or else of the host."""
        parent = self.host()
        if pid is not None:
            title = self._names.title(self._header, pid)
            parent = self._tree.track(parent, title, key=(self.number, pid))
        if gpu_id:
            name = self._gpu_names.get(gpu_id)
            parent = self._tree.track(parent, f"GPU {gpu_id}" + (f" ({name})" if name else ""))
        return parent
