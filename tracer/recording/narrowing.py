"""Applying a selection: each trace's window on its own clock, and whose records are kept.

Some selections need the inputs looked through first: for the processes that they mean, and then
for the landmark or the end that they count from. `Selector.search` does that, from summaries
wherever files have them.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import attrs

from tracer.errors import InputError
from tracer.kfd.pairing import Pairers
from tracer.recording import moments
from tracer.recording.events import Needs, needs_nothing
from tracer.recording.landmarks import Landmark, LandmarkSearch, Span
from tracer.recording.moments import Moment
from tracer.recording.owners import ALWAYS, FIRST_NS, LAST_NS, Owners, ProcessSearch, clock_key
from tracer.recording.selection import Selection, is_same_host
from tracer.recording.window import AFTER_NS, Window
from tracer.records import arrays
from tracer.records.batch import Batch
from tracer.records.header import Header, trace_key
from tracer.records.schema import NO_TIME
from tracer.text import DAY_NS

_MAX_HOSTS = 4096  # that are remembered, for messages
_MAX_NAMES = 10


class _Edges(NamedTuple):
    """From `since_ns` up to, but not including, `until_ns`."""

    since_ns: int
    until_ns: int


class Selector:
    """Narrows paired batches. `matched` says whether anything but context has been kept."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.matched = False
        self._warnings: list[str] = []
        self._owners: dict[Hashable, Owners] = {}
        self._span = Span()
        self._landmark: Landmark | None = None
        self._windows: dict[Hashable, Window | None] = {}
        self._hosts_seen: dict[str, None] = {}

    @property
    def must_search(self) -> bool:
        """Whether `search` must come first. A pid alone can do without, as the host's pid."""
        return bool(self.selection.jobs) or self.selection.depends_on_span

    def search(self, read: Callable[[Needs], Iterable[Batch]]) -> None:
        """Look through the inputs, of which each call of `read` gives the unpaired batches."""
        if self.selection.jobs or self.selection.pids:
            self._find_processes(read)
        if self.selection.depends_on_span:
            self._find_times(read)

    def _find_processes(self, read: Callable[[Needs], Iterable[Batch]]) -> None:
        search = ProcessSearch(self.selection)
        for batch in read(needs_nothing):
            self._note_host(batch.header)
            search.add(batch)
        self.check_hosts()
        undated = search.undated()

        def is_near_a_birth(header: Header, min_ns: int, max_ns: int) -> bool:
            intervals = undated.get(clock_key(header), ())
            return any(min_ns <= last and first <= max_ns for first, last in intervals)

        if undated:
            search.date_by_events(read(is_near_a_birth))
        self._owners = search.owners()
        self._warnings = search.warnings

    def _find_times(self, read: Callable[[Needs], Iterable[Batch]]) -> None:
        around = self.selection.around
        search = LandmarkSearch(around, self._owners_of) if isinstance(around, str) else None
        pairers = Pairers()
        for batch in read(needs_nothing):
            self._note_host(batch.header)
            if not self._is_wanted(batch.header):
                continue
            self._span.add(self._within_job(batch))
            if search:
                for paired in pairers.feed(batch) if search.needs_spans else [batch]:
                    search.add(paired)
        self.check_hosts()
        if search:
            self._landmark = search.landmark()
        self._settle_times_of_day()

    def _within_job(self, batch: Batch) -> Batch:
        """With a job, "the end" is the job's."""
        owners = self._owners_of(batch.header)
        if not (batch.end and batch.end.time_ns is not None and owners and owners.lifetimes):
            return batch
        end_ns = min(batch.end.time_ns, owners.lifetimes[-1].last_ns)
        return Batch(header=batch.header, end=attrs.evolve(batch.end, time_ns=end_ns))

    def _settle_times_of_day(self) -> None:
        first_ns, last_ns = self._span.first_unix_ns, self._span.last_unix_ns
        if first_ns is None or last_ns is None:
            return
        settled: dict[str, Any] = {}
        for name in "since", "around", "until":
            moment = getattr(self.selection, name)
            if not isinstance(moment, Moment):
                continue
            if moment.origin == "midnight":
                moment = settled[name] = moments.settle(moment, first_ns, last_ns)
            if moment.origin == "unix":  # --until means the next time that the clock showed this
                first_ns, last_ns = moment.ns + 1, moment.ns + DAY_NS
        self.selection = attrs.evolve(self.selection, **settled)

    def _note_host(self, header: Header) -> None:
        if header.host is not None and len(self._hosts_seen) < _MAX_HOSTS:
            self._hosts_seen[header.host] = None

    def chosen_pids(self) -> set[int]:
        """Return the pids that `search` found, on any host."""
        return {pid for owners in self._owners.values() for pid in owners.pids}

    def learnt(self) -> tuple[bool, dict[str, None]]:
        """Return what a copy of this selector, in another process, must `learn`."""
        return self.matched, self._hosts_seen

    def learn(self, learnt: tuple[bool, dict[str, None]]) -> None:
        matched, hosts = learnt
        self.matched |= matched
        self._hosts_seen |= hosts

    def check_hosts(self) -> None:
        """After a whole pass, raise InputError if it met none of the hosts that were asked for."""
        if not self.selection.hosts or any(map(self.selection.has_host, self._hosts_seen)):
            return
        remedy = "none names a host; leave out --host"
        if self._hosts_seen:
            remedy = (
                f"choose from their hosts, such as {', '.join(list(self._hosts_seen)[:_MAX_NAMES])}"
            )
        names = " or ".join(sorted(self.selection.hosts))
        raise InputError(f"nothing in the inputs is from host {names}", remedy=remedy)

    @property
    def warnings(self) -> list[str]:
        """What is worth saying after a whole pass."""
        lines = list(self._warnings)
        for name in sorted(self.selection.hosts):
            if not any(is_same_host(name, host) for host in self._hosts_seen):
                lines.append(f"nothing in the inputs is from host {name}: check its spelling")
        if not self.matched:
            also = ", or check --pid" if self.selection.pids else ""
            lines.append(f"nothing in the inputs matches: widen --since and --until{also}")
        return lines

    def needs(self, header: Header, min_ns: int, max_ns: int) -> bool:
        """Say whether a digest cannot stand in for a trace's records between these two times."""
        if header.start_ns is None:
            return True
        edges = self._edges(header, header.start_ns)
        return edges is not None and max_ns >= edges.since_ns and min_ns < edges.until_ns + AFTER_NS

    def narrow(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield what is selected. Traces that have no part in it are left out."""
        self.rewind()
        for batch in batches:
            yield from self.feed(batch)

    def rewind(self) -> None:
        """Get ready for another pass, even if the last one was left unfinished."""
        self._windows.clear()

    def feed(self, batch: Batch) -> list[Batch]:
        """Return what is selected of one batch, and anything that had to wait for it."""
        header, key = batch.header, trace_key(batch.header)
        if key not in self._windows:
            self._note_host(header)
            start_ns = _earliest_ns(batch) if header.start_ns is None else header.start_ns
            if start_ns is None and not batch.end:
                # A log's first lines have no time, so no window excludes them.
                if not batch or not self._is_wanted(header):
                    return []
                self.matched = True
                return [batch]
            edges = self._edges(header, start_ns or 0)
            owners = self._owners_of(header)
            self._windows[key] = edges and Window(header, start_ns or 0, *edges, owners)
        window = self._windows.pop(key) if batch.end else self._windows[key]
        if window is None:
            return []
        kept = window.narrow(batch)
        self.matched |= window.matched
        return kept

    def _owners_of(self, header: Header) -> Owners | None:
        """Return the chosen processes of a trace, or None if all are wanted."""
        selection, key = self.selection, clock_key(header)
        if not selection.jobs and not selection.pids:
            return None
        if key not in self._owners:
            pids = () if selection.jobs else selection.pids_on(header.host)
            self._owners[key] = Owners({pid: [ALWAYS] for pid in pids})
        return self._owners[key]

    def _is_wanted(self, header: Header) -> bool:
        owners = self._owners_of(header)
        return self.selection.has_host(header.host) and (owners is None or bool(owners.pids))

    def _edges(self, header: Header, start_ns: int) -> _Edges | None:
        """Return a trace's window, or None if it has none."""
        edges = self._asked_for(header, start_ns) if self._is_wanted(header) else None
        if edges is None:
            return None
        since_ns, until_ns = edges
        owners = self._owners_of(header)
        if owners and owners.lifetimes:
            since_ns = max(since_ns, owners.lifetimes[0].first_ns)
            until_ns = min(until_ns, owners.lifetimes[-1].last_ns + 1)
        since_ns, until_ns = max(since_ns, FIRST_NS), min(until_ns, LAST_NS)
        if until_ns <= max(since_ns, header.start_ns or FIRST_NS):
            return None
        return _Edges(since_ns, until_ns)

    def _asked_for(self, header: Header, start_ns: int) -> _Edges | None:
        selection = self.selection
        if self._landmark:
            shift_ns = _shift_ns(self._landmark.header, header)
            if shift_ns is None:
                return None
            first_ns = self._landmark.first_ns + shift_ns
            last_ns = self._landmark.last_ns + shift_ns
        elif isinstance(selection.around, Moment):
            first_ns = last_ns = self._place(selection.around, header, start_ns)
        else:
            since, until = selection.since, selection.until
            since_ns = self._place(since, header, start_ns) if since else FIRST_NS
            return _Edges(since_ns, self._place(until, header, start_ns) if until else LAST_NS)
        return _Edges(first_ns - selection.margin_ns, last_ns + selection.margin_ns + 1)

    def _place(self, moment: Moment, header: Header, start_ns: int) -> int:
        """Return a moment on a trace's own clock."""
        offset_ns = header.unix_ns(0)
        if moment.origin == "start":
            return start_ns + moment.ns
        if moment.origin == "end":
            if offset_ns is None or self._span.last_unix_ns is None:
                return self._span.ends.get(trace_key(header), start_ns) - moment.ns
            return self._span.last_unix_ns - offset_ns - moment.ns
        if offset_ns is None or moment.origin == "midnight":
            raise InputError(
                f"{header.settings.get('file', 'an input')} has no wall-clock time with a year "
                "and a time zone",
                remedy="give times as durations from its start, such as 90s",
            )
        return moment.ns - offset_ns


def _shift_ns(source: Header, target: Header) -> int | None:
    """Return what turns one trace's times into another's, or None if nothing ties the two."""
    if clock_key(source) == clock_key(target):
        return 0
    source_offset, target_offset = source.unix_ns(0), target.unix_ns(0)
    if source_offset is None or target_offset is None:
        return None
    return source_offset - target_offset


def _earliest_ns(batch: Batch) -> int | None:
    columns = (arrays.raw(table, "time_ns") for table in batch.tables.values())
    known = (times[times != NO_TIME] for times in columns)
    return min((int(times.min()) for times in known if times.size), default=None)
