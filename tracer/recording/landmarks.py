"""Finding when the inputs begin and end, and the incident or the stall that `--around` names."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from tracer.errors import InputError
from tracer.logs.incidents import Incidents
from tracer.recording.owners import LAST_NS, Owners, clock_key
from tracer.recording.selection import ANY_INCIDENT, LONGEST_STALL
from tracer.records import Stall, arrays
from tracer.records.batch import Batch
from tracer.records.header import Header, trace_key

_IDS = {"reset": "gpu-reset"}
_NOUNS = {"gpu-reset": "GPU reset", "vm-fault": "VM fault"}


class Landmark(NamedTuple):
    """From the first sign of something to the last, on the clock of the trace with `header`."""

    header: Header
    first_ns: int
    last_ns: int

    @property
    def lateness(self) -> int:
        """Orders the landmarks of several hosts."""
        return self.header.unix_ns(self.first_ns) or self.first_ns


class Span:
    """When the traces begin and end."""

    def __init__(self) -> None:
        self.ends: dict[Hashable, int] = {}  # by `trace_key`, each on its own clock
        self.first_unix_ns: int | None = None
        self.last_unix_ns: int | None = None

    def add(self, batch: Batch) -> None:
        header = batch.header
        if batch.end is None or batch.end.time_ns is None:
            return
        self.ends[trace_key(header)] = batch.end.time_ns
        last_ns = header.unix_ns(batch.end.time_ns)
        if last_ns is None or header.start_unix_ns is None:
            return
        if self.first_unix_ns is None or self.last_unix_ns is None:
            self.first_unix_ns, self.last_unix_ns = header.start_unix_ns, last_ns
        self.first_unix_ns = min(self.first_unix_ns, header.start_unix_ns)
        self.last_unix_ns = max(self.last_unix_ns, last_ns)


class LandmarkSearch:
    """Give it every batch, paired if it `needs_spans`, and then ask for the `landmark`.

    That is the longest stall, or the last incident of a kind, that concerns the chosen processes.
    `owners_of` gives those for a trace, or None if all are wanted.
    """

    def __init__(self, name: str, owners_of: Callable[[Header], Owners | None]) -> None:
        self.needs_spans = name == LONGEST_STALL
        self._id = _IDS.get(name, name)
        self._owners_of = owners_of
        self._longest: Landmark | None = None
        self._open_since: dict[Hashable, int] = {}
        self._incidents: dict[Hashable, tuple[Header, Incidents]] = {}

    def add(self, batch: Batch) -> None:
        header = batch.header
        owners = self._owners_of(header)
        if owners is not None:
            owners.threads.learn(batch)
        if self.needs_spans:
            self._add_stalls(batch, owners)
            return
        key = clock_key(header)
        if key not in self._incidents:
            self._incidents[key] = header, Incidents()
        self._incidents[key][1].add(batch)

    def _add_stalls(self, batch: Batch, owners: Owners | None) -> None:
        trace = trace_key(batch.header)
        table = batch.tables.get(Stall)
        if table:
            starts, lengths = arrays.raw(table, "time_ns"), arrays.raw(table, "duration_ns")
            is_wanted = np.ones(table.length, np.bool_) if owners is None else owners.mask(table)
            is_open = is_wanted & arrays.equals(table, "outcome", "open")
            if is_open.any():
                since_ns = self._open_since.get(trace, LAST_NS)
                self._open_since[trace] = int(starts[is_open].min(initial=since_ns))
            length_ns = int(lengths[is_wanted].max(initial=-1))
            if length_ns >= 0:
                start_ns = int(starts[is_wanted & (lengths == length_ns)].max())
                self._offer(Landmark(batch.header, start_ns, start_ns + length_ns))
        if batch.end and batch.end.time_ns is not None and trace in self._open_since:
            self._offer(Landmark(batch.header, self._open_since.pop(trace), batch.end.time_ns))

    def _offer(self, stall: Landmark) -> None:
        candidates = [stall, self._longest or stall]
        self._longest = max(candidates, key=lambda s: (s.last_ns - s.first_ns, s.lateness))

    def _of_incidents(self) -> Iterator[Landmark]:
        for header, incidents in self._incidents.values():
            owners = self._owners_of(header)
            for incident in incidents.all():
                if self._id not in (ANY_INCIDENT, incident.id) or incident.time_ns is None:
                    continue
                thread = incident.tid if incident.id == "vm-fault" else None
                if owners is None or owners.includes(incident.pid or thread, incident.time_ns):
                    yield Landmark(header, incident.time_ns, incident.end_ns or incident.time_ns)

    def landmark(self) -> Landmark:
        """Raises InputError if there is none."""
        found = max(self._of_incidents(), key=lambda each: each.lateness, default=self._longest)
        if found is None:
            raise InputError(
                f"the inputs hold no {_NOUNS.get(self._id, self._id)} with a time",
                remedy="leave out --around",
            )
        return found
