"""Records and incidents as aligned lines for people."""

import functools
import os
from typing import NamedTuple

import attrs

from tracer import records as r
from tracer.analysis.processes import LIFECYCLE, Processes
from tracer.logs.incident import Incident
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.text import MICROSECOND_NS, SECOND_NS, format_duration, local_time, printable
from tracer.views import phrases
from tracer.views.style import Style, paint
from tracer.views.tail.details import details

MAX_PROCESSES = 65536
MAX_DETAILS = 1000  # characters

_TRANSFERS = (r.Migration, r.MigrateStart, r.MigrateEnd, r.Copy)
_NAMING_A_THREAD = (r.VmFault, r.ProcessStart, r.ProcessEnd)
_STYLED_KINDS: dict[Style, list[type[r.Record]]] = {
    "problem": [r.Stall, r.StallCause, r.VmFault, r.ResetStart, r.ResetEnd],
    "warning": [r.QueueEvict, r.QueueRestore, r.Invalidation, r.Throttle, r.KernelLog],
    "gap": [r.Lost, r.Dropped, r.Notice],
    "transfer": [r.Migration, r.MigrateStart, r.MigrateEnd, r.Copy],
    "fault": [r.PageFault, r.FaultStart, r.FaultEnd],
    "work": [r.Kernel, r.ApiCall],
    "strong": [r.Mark],
}
_STYLES = {kind: style for style, kinds in _STYLED_KINDS.items() for kind in kinds}


@attrs.define
class Line:
    """One record, or the same one from several GPUs. `site` is the code that caused a stall."""

    header: Header
    record: r.Record
    gpu_ids: list[int | None]
    site: str | None = None


class IncidentLine(NamedTuple):
    """An incident, and the header of its host."""

    header: Header
    incident: Incident


class _Cells(NamedTuple):
    """What a line has after its time and its host."""

    kind: str
    style: Style
    gpu: str
    process: str
    duration: str
    text: str


class _Second(NamedTuple):
    date: str
    time_of_day: str


class Formatter:
    """Spells lines, naming processes from the batches that it has been shown.

    Lines have the time of day. They have the date too with `dates`, or from the first line that
    falls on another day than the one before.
    """

    def __init__(self, *, colour: bool, dates: bool = False, hosts: bool = False) -> None:
        self._colour = colour
        self._shows_dates = dates
        self._shows_hosts = hosts
        self._processes = Processes(max_processes=MAX_PROCESSES)
        # For pids that have had one holder, which is most. Any news of a process empties it.
        self._labels: dict[tuple[Header, int], str] = {}
        self._own_host = os.uname().nodename
        self._first_date: str | None = None
        self._has_said_simulated = False

    def learn(self, batch: Batch) -> str:
        """Take in the names in a batch. Returns what to print before its lines, if anything."""
        self._processes.add(batch)
        if len(self._labels) > MAX_PROCESSES or not batch.tables.keys().isdisjoint(LIFECYCLE):
            self._labels.clear()
        if batch.header.host not in (None, self._own_host):
            self._shows_hosts = True
        if not batch.header.simulated or self._has_said_simulated:
            return ""
        self._has_said_simulated = True
        return self._paint("SIMULATED DATA: no real GPU made these events", "warning") + "\n"

    def format(self, line: Line | IncidentLine) -> str:
        """Return a line, with its newline."""
        if isinstance(line, IncidentLine):
            found = line.incident
            return self._join(line.header, found.time_ns, found.stamp, self._incident_cells(line))
        stamp = line.record.stamp if isinstance(line.record, r.KernelLog) else None
        return self._join(line.header, line.record.time_ns, stamp, self._record_cells(line))

    def _join(self, header: Header, time_ns: int | None, stamp: str | None, cells: _Cells) -> str:
        before = ""
        unix_ns = header.unix_ns(time_ns)
        second = None if unix_ns is None else _second(unix_ns // SECOND_NS)
        if second is None or unix_ns is None:
            when = printable(stamp) if stamp else _since_boot(time_ns)
        else:
            before = self._notice_date(second.date)
            when = f"{second.time_of_day}.{unix_ns % SECOND_NS // MICROSECOND_NS:06}"
            if self._shows_dates:
                when = f"{second.date} {when}"
        host = printable(f" {header.host or '?':<12}") if self._shows_hosts else ""
        text = cells.text
        if len(text) > MAX_DETAILS:
            text = text[:MAX_DETAILS] + "..."
        rest = printable(
            f"{cells.gpu:<14} {cells.process:<20} {cells.duration:>7}  {text}".rstrip(" ")
        )
        time = self._paint(f"{when:>15}", "aside")
        return f"{before}{time}{host} {self._paint(f'{cells.kind:<13}', cells.style)} {rest}\n"

    def _notice_date(self, date: str) -> str:
        """Begin to show dates if this is a second one. Returns the line that says so, if any."""
        self._first_date = self._first_date or date
        if self._shows_dates or date == self._first_date:
            return ""
        self._shows_dates = True
        return self._paint(f"The lines above are from {self._first_date}.", "aside") + "\n"

    def _paint(self, text: str, style: Style) -> str:
        return paint(text, style) if self._colour else text

    def _record_cells(self, line: Line) -> _Cells:
        record = line.record
        duration = format_duration(record.duration_ns) if hasattr(record, "duration_ns") else ""
        text = details(record, functools.partial(_gpu_name, line.header))
        return _Cells(
            kind=record.kind,
            style=_STYLES.get(type(record), "plain"),
            gpu=_gpus(line),
            process=self._owner(line.header, record),
            duration=duration,
            text=f"{text}, at {line.site}" if line.site else text,
        )

    def _incident_cells(self, line: IncidentLine) -> _Cells:
        header, incident = line
        text = f"{phrases.incident(incident)} [{incident.id}]"
        moment = local_time(header.unix_ns(incident.time_ns))
        if moment and not self._shows_dates:
            text += f" on {moment:%Y-%m-%d}"
        process = "-"
        if incident.pid is not None:
            process = self._process(header, incident.pid, incident.time_ns, incident.name)
        return _Cells("incident", "problem", incident.pci_address or "-", process, "", text)

    def _owner(self, header: Header, record: r.Record) -> str:
        if isinstance(record, _NAMING_A_THREAD):
            return f"{printable(record.name)}[{record.tid}]"
        pid = getattr(record, "pid", None)
        # The pid of a Dropped is that of the reader, which is us.
        if not isinstance(pid, int) or isinstance(record, r.Dropped):
            return "-"
        return self._labels.get((header, pid)) or self._process(header, pid, record.time_ns)

    def _process(
        self, header: Header, pid: int, time_ns: int | None, name: str | None = None
    ) -> str:
        life = self._processes.of(header, pid, time_ns)
        text = f"{printable(life.name or name or '')}[{pid}]"
        if life.rank is not None:
            text += f" rank {life.rank}"
        if name is None and life.exit_ns is None and len(life.machine.lives[pid]) == 1:
            self._labels[header, pid] = text
        return text


@functools.lru_cache(maxsize=16)
def _second(unix_seconds: int) -> _Second | None:
    moment = local_time(unix_seconds * SECOND_NS)
    if moment is None:
        return None
    return _Second(f"{moment:%Y-%m-%d}", f"{moment:%H:%M:%S}")


def _since_boot(time_ns: int | None) -> str:
    if time_ns is None:
        return "?"
    seconds, rest_ns = divmod(time_ns, SECOND_NS)
    return f"{seconds}.{rest_ns // MICROSECOND_NS:06}"


def _gpus(line: Line) -> str:
    count = len(line.gpu_ids)
    if count > 1:
        return f"{count} sim. GPUs" if line.header.simulated else f"{count} GPUs"
    gpu_id = line.gpu_ids[0]
    if isinstance(line.record, _TRANSFERS):
        gpu_id = line.record.src_gpu_id or line.record.dst_gpu_id
    if not gpu_id or not isinstance(gpu_id, int):
        return "-"
    return _gpu_name(line.header, gpu_id)


@functools.lru_cache(maxsize=1024)
def _gpu_name(header: Header, gpu_id: int | None) -> str:
    if gpu_id is None:
        return "?"
    if gpu_id == 0:
        return "host"
    for gpu in header.gpus:
        if gpu.gpu_id == gpu_id:
            name = "simulated" if gpu.simulated else gpu.architecture or gpu.name or "gpu"
            return f"{name}#{gpu_id}"
    return f"gpu#{gpu_id}"
