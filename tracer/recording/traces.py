"""Frames' bodies in, batches out: which trace each belongs to, and which part of it we hold.

Time that we do not hold was not traced. So each unbroken *stretch* of a trace comes out as a trace
of its own: a batch with only its header, its records, and a batch with its `End`. The header of a
stretch that begins in mid-trace has `start_ns` moved to that point.

A stretch goes through these states:

- *Waiting.* We have its header, but need its first records before we can give that out: to learn
  when it begins, if the header does not say, or to see whether it is a copy of one already read.
- *Open.* Each frame's `position` is checked against the count so far. What came twice is dropped,
  and what is missing becomes a `Lost` record.
- *Continued.* Its file has ended. If the next one takes up at the same position it is open again,
  and otherwise it ends and a new stretch begins.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from tracer.recording import headers, tables, times
from tracer.recording.bodies import Body
from tracer.recording.summary import Part
from tracer.recording.tables import Malformed, expect
from tracer.records import Lost
from tracer.records.batch import Batch
from tracer.records.header import End, Header

MAX_TRACES = 16384  # begun and not ended
MAX_REMEMBERED = 100_000  # files, whose copies are recognised
_MAX_POSITION = 2**62
_MAX_WAITING_FRAMES = 64


class _FileStart(NamedTuple):
    """What identifies the first records of one file of a trace, and so any copy of that file."""

    trace: str
    host: str | None
    position: int
    first_ns: int | None


@attrs.define
class _Stretch:
    name: str
    header: Header
    position: int | None  # of the next record, where that is known
    since_ns: int | None = None  # when it begins, if that is after the trace did
    latest_ns: int | None = None
    waiting: list[Batch] | None = None  # its repeated context, while it waits
    is_copy: bool = False
    is_at_file_start: bool = True
    continued: bool = False
    has_context: bool = False  # so the records that a new file repeats are not needed
    after_damage: bool = False  # and no frame has shown yet what that cost
    is_damaged: bool = False


def _time(value: Any) -> int | None:
    if expect(value, int, None) is not None and abs(value) >= 2**63:
        raise Malformed
    time_ns: int | None = value
    return time_ns


class Traces:
    """The traces that are being read. One of these lasts over all the files of a reading.

    `missing` counts the records that frames' positions show to be absent, `cut_short` the traces
    that never ended, and `copies` the files that had been read already. `headerless` is off for a
    live stream: there a trace is skipped until its header comes, and nothing ever waits.
    """

    def __init__(self, where: str = "file", *, headerless: bool = True) -> None:
        self.missing = 0
        self.cut_short = 0
        self.copies = 0
        self._where = where
        self._is_file = headerless
        self._open: dict[str, _Stretch] = {}
        self._read: dict[_FileStart, _Stretch] = {}
        self._names: set[str] = set()  # of the traces in `_read`

    def __len__(self) -> int:
        return sum(not stretch.continued for stretch in self._open.values())

    @property
    def is_continued(self) -> bool:
        """Whether some trace goes on in a file that has yet to come."""
        return len(self) < len(self._open)

    def take(self, body: Body, file_name: str) -> list[Batch]:
        """Return what one frame gives. Raises Malformed before it has changed anything."""
        type_ = body.get("type")
        if type_ not in ("header", "records", "end"):
            return []
        if type_ == "header":
            headers.check_version(body, file_name)
        name, position = expect(body.get("trace"), str), expect(body.get("position"), int)
        if not 0 <= position < _MAX_POSITION:
            raise Malformed
        if type_ == "header":
            since_ns = _time(body.get("since_ns"))
            return list(self._header(name, position, headers.unpack(body), since_ns))
        if type_ == "records":
            batch = tables.unpack(body)
            count = 0 if body.get("repeated") else len(body["order"])
            return list(self._records(name, position, batch, count))
        end = End(time_ns=_time(body.get("time_ns")), complete=bool(body.get("complete", True)))
        return list(self._end(name, position, None if body.get("continued") else end))

    def header_of(self, part: Part) -> Header | None:
        """Return the header that a file's part would come under, if `pass_over` can take it."""
        stretch = self._open.get(part.trace)
        if stretch is None:
            is_new = part.trace not in self._names and len(self._open) < MAX_TRACES
            return part.header if is_new else None
        takes_up = stretch.continued and stretch.position == part.position
        if takes_up and stretch.waiting is None and stretch.has_context:
            return stretch.header
        return None

    def pass_over(self, part: Part) -> Iterator[Batch]:
        """Give the digest of a file's part in place of its records."""
        if part.trace not in self._open:
            assert part.header is not None
            yield from self._header(part.trace, part.position, part.header, None)
        stretch = self._open[part.trace]
        if part.count:
            self._remember(stretch, part.position, part.first_ns)
            stretch.has_context = True
        stretch.position = part.position + part.count
        if part.latest_ns is not None:
            stretch.latest_ns = max(part.latest_ns, stretch.latest_ns or part.latest_ns)
        if part.digest:
            yield part.digest.with_origin(stretch.header)
        yield from self._end(part.trace, stretch.position, part.end)

    def _header(
        self, name: str, position: int, header: Header, since_ns: int | None
    ) -> Iterator[Batch]:
        stretch = self._open.get(name)
        if stretch and not stretch.continued:
            return
        if stretch and position == stretch.position:
            stretch.continued, stretch.is_at_file_start = False, True
            return
        if stretch:  # a file is missing, or they were given out of order
            yield from self._reach(stretch, position)
            yield from self._close(name)
        stretch = _Stretch(name, header, position, since_ns, waiting=[])
        yield from self._add(stretch)
        lacks_start = position > 0 and since_ns is None
        if not self._is_file or not (lacks_start or name in self._names):
            yield from self._begin(stretch)

    def _add(self, stretch: _Stretch) -> Iterator[Batch]:
        if len(self._open) >= MAX_TRACES:
            yield from self._close(next(iter(self._open)))
        self._open[stretch.name] = stretch

    def _begin(self, stretch: _Stretch) -> Iterator[Batch]:
        """Stop waiting, and give out the header."""
        context, stretch.waiting = stretch.waiting or [], None
        if stretch.since_ns is not None and stretch.header.start_ns is not None:
            stretch.header = headers.starting_at(stretch.header, stretch.since_ns)
        stretch.latest_ns = stretch.header.start_ns
        yield Batch(header=stretch.header)
        for batch in context:
            yield batch.with_origin(stretch.header)

    def _records(self, name: str, position: int, batch: Batch, count: int) -> Iterator[Batch]:
        if name not in self._open:
            if not self._is_file:
                return
            yield from self._add(_Stretch(name, Header(trace_id=name), None, is_damaged=True))
            yield from self._begin(self._open[name])
        stretch = self._open[name]
        stretch.continued = False
        if stretch.waiting is not None and not count:
            if len(stretch.waiting) < _MAX_WAITING_FRAMES:
                stretch.waiting.append(batch)
            return
        if count and stretch.is_at_file_start:
            self._first_records(stretch, position, batch)
        known = (stretch.position or 0) - position
        if known > 0:
            if known >= count:
                return
            _, batch = batch.split([known])
            position, count = position + known, count - known
        if stretch.waiting is not None:
            yield from self._begin(stretch)
        yield from self._reach(stretch, position)
        if count or not stretch.has_context:
            stretch.position = position + count
            stretch.has_context |= bool(count)
            stretch.latest_ns = times.latest_ns(batch, stretch.latest_ns)
            yield batch.with_origin(stretch.header)

    def _first_records(self, stretch: _Stretch, position: int, batch: Batch) -> None:
        """Learn from the first records of a file whether it is a copy, and when it begins."""
        stretch.is_at_file_start = False
        original = self._remember(stretch, position, times.first_ns(batch))
        if stretch.waiting is None:
            return
        if original is not stretch:
            # Only what the original lacked is new, as when that was a copy taken in mid-write.
            self.copies += 1
            stretch.is_copy = True
            stretch.position, stretch.since_ns = original.position, original.latest_ns
        elif stretch.since_ns is None and (position > 0 or batch.count(Lost)):
            # After a failed write, a recorder starts its positions again with a `Lost` record.
            stretch.since_ns = times.arrival_ns(batch)

    def _remember(self, stretch: _Stretch, position: int, first_ns: int | None) -> _Stretch:
        """Return the stretch in which these first records of a file were first read."""
        if not self._is_file or len(self._read) >= MAX_REMEMBERED:
            return stretch
        self._names.add(stretch.name)
        start = _FileStart(stretch.name, stretch.header.host, position, first_ns)
        return self._read.setdefault(start, stretch)

    def _end(self, name: str, position: int, end: End | None) -> Iterator[Batch]:
        stretch = self._open.get(name)
        if stretch is None:
            return
        if stretch.waiting is not None and end is not None:
            if stretch.is_copy:
                del self._open[name]
                return
            if stretch.since_ns is None and position > 0:
                stretch.since_ns = end.time_ns
            yield from self._begin(stretch)
        yield from self._reach(stretch, position)
        if end is None:
            stretch.continued = True
            return
        self.cut_short += not end.complete
        del self._open[name]
        if stretch.is_damaged:
            end = attrs.evolve(end, complete=False)
        yield Batch(header=stretch.header, end=end)

    def _reach(self, stretch: _Stretch, position: int) -> Iterator[Batch]:
        """Go on to a frame's position, and report the records that lie before it."""
        # Without its header we cannot know where in the trace this file began.
        count = None if stretch.position is None else position - stretch.position
        if position and (count is None or count > 0):
            if stretch.waiting is not None:
                yield from self._begin(stretch)
            self.missing += count or 0
            stretch.has_context = False
            stretch.is_damaged |= self._is_file
            yield self._lost(stretch, count)
        stretch.position = max(position, stretch.position or 0)
        stretch.after_damage = False

    def _lost(self, stretch: _Stretch, count: int | None) -> Batch:
        lost = Lost(time_ns=stretch.latest_ns, where=self._where, count=count)
        return Batch([lost], header=stretch.header)

    def damage(self) -> None:
        """Each trace's next frame will show what this cost it. One with none may have lost any."""
        for stretch in self._open.values():
            if not stretch.continued:
                stretch.after_damage = True
                stretch.is_damaged |= self._is_file

    def _close(self, name: str, *, running: bool = False) -> Iterator[Batch]:
        stretch = self._open.pop(name)
        if stretch.waiting is not None:
            if stretch.is_copy:
                return
            yield from self._begin(stretch)
        if stretch.after_damage:
            yield self._lost(stretch, None)
        is_cut = not (stretch.continued or running)
        self.cut_short += is_cut
        complete = not (is_cut or stretch.is_damaged)
        end = End(time_ns=stretch.latest_ns, complete=complete, running=running)
        yield Batch(header=stretch.header, end=end)

    def close(self, *, continued_too: bool, running: bool = False) -> Iterator[Batch]:
        """End the traces that have no end frame. With `running`, that is no fault of theirs."""
        for name, stretch in list(self._open.items()):
            if continued_too or not stretch.continued:
                yield from self._close(name, running=running and not stretch.continued)
