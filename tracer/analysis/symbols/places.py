"""Puts names on addresses: the mapping that holds a range, and the code at a sample's ip."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tracer.analysis import wording
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import Finding, HotRange, SampleTotal, Site
from tracer.analysis.symbols.lookup import Location, Symbols
from tracer.analysis.totals.ranges import Range
from tracer.analysis.totals.tables import Ints, pick
from tracer.records.batch import Batch

if TYPE_CHECKING:
    from tracer.analysis.totals.state import State

MAX_SITES = 3  # of a range or an event
MAX_LOOKUPS = 200  # since each may read an ELF file


def site_at(ip: int, location: Location, count: int) -> Site:
    """Build the report's form of a named instruction."""
    return Site(
        count=count,
        ip=ip,
        object=location.path,
        function=location.function,
        file=location.file,
        line=location.line,
    )


class Places:
    def __init__(self, state: "State") -> None:
        self._state = state
        self.search = state.ranges.search()
        self._culprits = state.culprits.culprits()
        self._counts, self._sites = state.culprits.sites()
        self._symbols: dict[Machine, Symbols] = {}
        self._located: dict[
            tuple[int, int], tuple[str | None, str | None, str | None, int | None]
        ] = {}

    def ranges(self) -> dict[int, list[HotRange]]:
        """Each process's hottest ranges."""
        state = self._state
        found = [
            (state.processes.lives[life], hot)
            for life in self.search.busiest()
            for hot in self.search.hottest(life, state.mappings.boundaries(life))
        ]
        named: dict[int, list[HotRange]] = {}
        for life, hot in sorted(found, key=lambda pair: -pair[1].round_trips):
            named.setdefault(life.index, []).append(self._name(life, hot))
        return named

    def samples(self, machine: Machine) -> tuple[SampleTotal, ...]:
        events, *rows = self._sites[machine.index]
        everyone = self._state.processes.lives
        found = []
        for event, count in self._counts.tuples(machine.index)[:MAX_LOOKUPS]:
            lives, ips, counts, times = pick(rows, events == event)
            sites = (
                self._site(everyone[lives[row]], ips[row], counts[row], times[row])
                for row in np.argsort(-counts, kind="stable")[:MAX_SITES]
                if ips[row] != -1
            )
            name = self._state.culprits.events.texts[event]
            found.append(SampleTotal(event=name, count=count, sites=tuple(sites)))
        return tuple(found)

    def stack_site(self, life: Life, stack: Sequence[int], count: int, time_ns: int) -> Site | None:
        """Return the place in the job's own code that a stack of return addresses came from."""
        found = self._symbols_of(life.machine).caller(life.pid, stack, time_ns)
        return None if found is None else site_at(found[0], found[1], count)

    def notes(self) -> Iterator[Finding]:
        for symbols in self._symbols.values():
            for text in symbols.notes:
                yield wording.note("symbols", wording.sentence(text), "Some code has no name.")

    def _name(self, life: Life, hot: Range) -> HotRange:
        mapping = self._state.mappings.holder(life.index, hot.address, hot.last_ns)
        rows = self._culprits[life.index]
        inside = (rows[1] < hot.address + hot.size_bytes) & (rows[2] > hot.address)
        ips, _, _, counts, times = pick(rows, inside)
        return HotRange(
            host=life.machine.header.host,
            pid=life.pid,
            mapping=(mapping.path or "[anonymous]") if mapping else None,
            pulled_back_by=tuple(self._commonest(life, ips, counts, times)),
            **hot._asdict(),
        )

    def _commonest(self, life: Life, ips: Ints, counts: Ints, times: Ints) -> Iterator[Site]:
        if len(ips):
            distinct, firsts, places = np.unique(ips, return_index=True, return_inverse=True)
            totals = np.bincount(places, counts).astype(np.int64)
            for row in np.argsort(-totals, kind="stable")[:MAX_SITES]:
                yield self._site(life, distinct[row], totals[row], times[firsts[row]])

    def _symbols_of(self, machine: Machine) -> Symbols:
        if machine not in self._symbols:
            symbols = self._symbols[machine] = Symbols()
            for table in self._state.mappings.of_machine.get(machine.index, ()):
                symbols.feed(Batch.from_tables([table], header=machine.header))
        return self._symbols[machine]

    def _site(self, life: Life, signed_ip: np.int64, count: np.int64, time_ns: np.int64) -> Site:
        ip = int(signed_ip) % 2**64
        key = life.index, ip
        if key not in self._located and len(self._located) < MAX_LOOKUPS:
            found = self._symbols_of(life.machine).locate(life.pid, ip, int(time_ns))
            self._located[key] = (
                (found.path, found.function, found.file, found.line) if found else (None,) * 4
            )
        path, function, file, line = self._located.get(key, (None,) * 4)
        return Site(count=int(count), ip=ip, object=path, function=function, file=file, line=line)
