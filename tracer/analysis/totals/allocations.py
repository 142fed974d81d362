"""Each process's allocations over time, so that an address can be put in the job's own terms.

Addresses are reused, so every question names a time. Allocations and frees reach us as separate
tables, and are applied together, in time order, at the end of each round. When there are too many
to keep, those that were freed longest ago go first.
"""

from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs
import numpy as np

from tracer import records
from tracer.analysis import wording
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import Finding, HotRange, RangeAllocation, Site
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.tables import HUGE, Ints, ints
from tracer.analysis.totals.traces import HeldTrace
from tracer.text import format_duration, format_size

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

MAX_KEPT = 200_000
MAX_SITES = 3
MAX_FRAMES = 32
PAGE_BYTES = 4096
# An address is said to be beside a buffer within the buffer's own size of it, or within this.
NEAR_BYTES = 2 << 20
# So close to a live buffer, an overrun is as likely as a use of what was there before.
ADJOINING_BYTES = 64 << 10

_Stack = tuple[int, ...]


@attrs.define(eq=False)
class _Buffer:
    """One allocation, from `made_ns` until `freed_ns`."""

    life: int
    address: int
    size_bytes: int
    memory: str
    made_ns: int
    stack: _Stack
    freed_ns: int = HUGE
    freed_by: _Stack | None = None  # None also if only a later allocation shows that it had gone

    @property
    def end(self) -> int:
        return self.address + self.size_bytes

    def overlaps(self, start: int, end: int) -> bool:
        return self.address < end and start < self.end

    def distance_to(self, page: int) -> int:
        """Return how many bytes lie between the buffer and a page outside it."""
        return max(page - self.end, self.address - page - PAGE_BYTES)


class Allocations(Fold):
    """The fold of `Allocation` and `Free` records."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._buffers: dict[int, dict[_Buffer, None]] = {}  # by process, oldest first
        self._latest: dict[tuple[int, int], _Buffer] = {}  # by process and address
        self._freed: deque[_Buffer] = deque()
        self._kept = 0
        self._has_forgotten = False
        self._with_gaps: set[Machine] = set()  # where some of these records were lost
        self._round: list[_Buffer | tuple[int, int, int, _Stack]] = []
        self._round_times: list[int] = []
        self._stacks: dict[_Stack, _Stack] = {}

    def handlers(self) -> Handlers:
        return {
            records.Allocation: self._queue_allocations,
            records.Free: self._queue_frees,
            records.Lost: self._add_losses,
        }

    def after_chunks(self, trace: HeldTrace) -> None:
        for row in np.argsort(self._round_times, kind="stable").tolist():
            change = self._round[row]
            if isinstance(change, _Buffer):
                self._allocate(change)
            else:
                self._free(*change)
        self._round, self._round_times = [], []

    def edges(self, life: int) -> Ints:
        """Return where a process's managed buffers begin and end, in whole pages.

        The other kinds of memory neither migrate nor fault.
        """
        found = set()
        for buffer in self._buffers.get(life, ()):
            if buffer.memory == "managed":
                found.add(buffer.address // PAGE_BYTES * PAGE_BYTES)
                found.add(-(-buffer.end // PAGE_BYTES) * PAGE_BYTES)
        return np.array(sorted(found), np.int64)

    def range_fields(self, life: Life, hot: HotRange, facts: "Facts") -> Fields:
        """Name the buffer that holds a hot range. A loop may have made it many times."""
        shapes: dict[tuple[int, int, str], list[_Buffer]] = {}
        for buffer in self._buffers.get(life.index, ()):
            is_timely = buffer.made_ns <= hot.last_ns and hot.first_ns <= buffer.freed_ns
            if is_timely and _holds(buffer, hot):
                shape = buffer.address, buffer.size_bytes, buffer.memory
                shapes.setdefault(shape, []).append(buffer)
        if not shapes:
            return {}

        def shared_ns(buffers: list[_Buffer]) -> int:
            return sum(min(b.freed_ns, hot.last_ns) - max(b.made_ns, hot.first_ns) for b in buffers)

        buffers = max(shapes.values(), key=shared_ns)
        allocation = RangeAllocation(
            address=buffers[0].address,
            size_bytes=buffers[0].size_bytes,
            memory=buffers[0].memory,
            sites=_sites(life, buffers, facts),
        )
        return {"allocation": allocation}

    def place(self, life: Life, page: int, time_ns: int | None, facts: "Facts") -> str | None:
        """Say where the page at an address lay among a process's buffers, or return None.

        The phrase follows "The address is", as in "4 KiB past the end of the 64 MiB from a.hip:4".
        With no time, it is the latest that we know.
        """
        if life.machine in self._with_gaps:  # a buffer that seems freed may have been made again
            return None
        now_ns = HUGE - 1 if time_ns is None else time_ns
        made = [buffer for buffer in self._buffers.get(life.index, ()) if buffer.made_ns <= now_ns]
        live = [buffer for buffer in made if now_ns < buffer.freed_ns]

        def named(buffer: _Buffer) -> str:
            site = facts.places.stack_site(life, buffer.stack, 1, buffer.made_ns)
            return f"the {format_size(buffer.size_bytes)} {origin(site, buffer.address)}"

        for buffer in reversed(live):
            if buffer.overlaps(page, page + PAGE_BYTES):
                offset = page - buffer.address
                where = f"{format_size(offset)} into" if offset > 0 else "at the start of"
                return f"{where} {named(buffer)}"

        phrases = []
        gone = [b for b in made if b.freed_by is not None and b.overlaps(page, page + PAGE_BYTES)]
        if gone:
            phrases.append(_freed_words(life, max(gone, key=lambda b: b.freed_ns), time_ns, facts))
        # Running past an end is far commoner than running before a start, so it wins a tie.
        nearest = min(live, key=lambda b: (b.distance_to(page), b.address), default=None)
        if nearest is not None:
            distance = nearest.distance_to(page)
            limit = ADJOINING_BYTES if gone else max(NEAR_BYTES, nearest.size_bytes)
            if distance <= limit:
                side = "past the end of" if page >= nearest.end else "before the start of"
                amount = format_size(distance) if distance else "just"
                phrases.append(f"{amount} {side} {named(nearest)}")
        return ", and ".join(phrases) or None

    def notes(self, facts: "Facts") -> Iterator[Finding]:
        if self._has_forgotten and facts.ranges:
            yield wording.limit_note("Old allocations were left out, so ranges may have no name")

    def _rows(self, chunk: Chunk) -> Iterator[tuple[int, int, int, _Stack]]:
        """Yield each record's process, address, time and stack."""
        times = ints(chunk.table, "time_ns").tolist()
        self._round_times += times
        addresses = ints(chunk.table, "address").tolist()
        stacks = map(self._shared, chunk.table.values("stack"))
        return zip(chunk.owners.tolist(), addresses, times, stacks, strict=True)

    def _shared(self, frames: _Stack | None) -> _Stack:
        """Return one tuple for all equal stacks, since most buffers come from a few places."""
        stack = tuple(frames or ())[:MAX_FRAMES]
        if len(self._stacks) >= MAX_KEPT:
            self._stacks.clear()
        return self._stacks.setdefault(stack, stack)

    def _queue_allocations(self, chunk: Chunk) -> None:
        sizes, memories = ints(chunk.table, "size_bytes").tolist(), chunk.table.values("memory")
        for row, size_bytes, memory in zip(self._rows(chunk), sizes, memories, strict=True):
            life, address, time_ns, stack = row
            self._round.append(_Buffer(life, address, size_bytes, memory, time_ns, stack))

    def _queue_frees(self, chunk: Chunk) -> None:
        self._round += self._rows(chunk)

    def _add_losses(self, chunk: Chunk) -> None:
        for lost in chunk.table.records():
            if lost.kinds is None:
                is_ours = lost.where in ("runtime", "sink")
            else:
                is_ours = records.Allocation.kind in lost.kinds or records.Free.kind in lost.kinds
            if is_ours:
                self._with_gaps.add(chunk.machine)

    def _allocate(self, buffer: _Buffer) -> None:
        key = buffer.life, buffer.address
        earlier = self._latest.get(key)
        if earlier is not None and earlier.made_ns >= buffer.made_ns:
            return  # each of a flight recorder's files repeats what is still allocated
        if earlier is not None:
            self._end(earlier, buffer.made_ns, None)
        if self._kept >= MAX_KEPT:
            self._forget_one()
        self._latest[key] = buffer
        self._buffers.setdefault(buffer.life, {})[buffer] = None
        self._kept += 1

    def _free(self, life: int, address: int, time_ns: int, stack: _Stack) -> None:
        buffer = self._latest.get((life, address))
        if buffer is not None and buffer.made_ns <= time_ns:
            self._end(buffer, time_ns, stack)

    def _end(self, buffer: _Buffer, time_ns: int, stack: _Stack | None) -> None:
        if buffer.freed_ns == HUGE:
            buffer.freed_ns, buffer.freed_by = time_ns, stack
            self._freed.append(buffer)

    def _forget_one(self) -> None:
        self._has_forgotten = True
        if self._freed:
            buffer = self._freed.popleft()
        else:  # the oldest of the oldest process
            buffer = next(iter(next(iter(self._buffers.values()))))
            self._with_gaps.add(self.state.processes.lives[buffer.life].machine)
        del self._buffers[buffer.life][buffer]
        if not self._buffers[buffer.life]:
            del self._buffers[buffer.life]
        if self._latest.get((buffer.life, buffer.address)) is buffer:
            del self._latest[buffer.life, buffer.address]
        self._kept -= 1


def source_line(site: Site) -> str:
    """Name a place in the code briefly: "model.hip:40", or else its function and file."""
    if site.file and site.line:
        return f"{site.file.rpartition('/')[2]}:{site.line}"
    return wording.site(site)


def origin(site: Site | None, address: int) -> str:
    """Return what follows a buffer's size: "from model.hip:40", or else "allocated at 0x7f00"."""
    return f"allocated at {address:#x}" if site is None else f"from {source_line(site)}"


def _holds(buffer: _Buffer, hot: HotRange) -> bool:
    """Tell whether a range lies in a buffer, whose own edges may be in the middle of a page."""
    starts_inside = buffer.address - PAGE_BYTES < hot.address
    return starts_inside and hot.address + hot.size_bytes < buffer.end + PAGE_BYTES


def _sites(life: Life, buffers: list[_Buffer], facts: "Facts") -> tuple[Site, ...]:
    """Return the places that made these buffers, the commonest first."""
    made_ns = {buffer.stack: buffer.made_ns for buffer in buffers}
    found: dict[int, Site] = {}
    for stack, count in Counter(buffer.stack for buffer in buffers).most_common(MAX_SITES):
        site = facts.places.stack_site(life, stack, count, made_ns[stack])
        if site is not None:
            earlier = found[site.ip].count if site.ip in found else 0
            found[site.ip] = attrs.evolve(site, count=count + earlier)
    return tuple(sorted(found.values(), key=lambda site: -site.count))


def _freed_words(life: Life, buffer: _Buffer, time_ns: int | None, facts: "Facts") -> str:
    words = "in a buffer freed"
    if time_ns is not None:
        words += f" {format_duration(time_ns - buffer.freed_ns)} earlier"
    site = facts.places.stack_site(life, buffer.freed_by or (), 1, buffer.freed_ns)
    return words if site is None else f"{words} at {source_line(site)}"
