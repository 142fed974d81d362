"""Records as aligned lines for people."""

import functools
import os
import time
from collections import OrderedDict
from collections.abc import Sequence

import attrs

from tracer import records as r
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.text import format_duration, printable
from tracer.views.tail.details import details

MAX_NAMES = 65536
MAX_DETAILS = 1000  # characters
# The driver stops a process on one GPU after another. Lines this close tell of the same thing.
TOGETHER_NS = 50_000_000

_RED, _YELLOW, _CYAN, _DIM = "1;31", "33", "36", "2"
_COLOURS = {
    **dict.fromkeys([r.Stall, r.VmFault, r.ResetStart, r.ResetEnd], _RED),
    **dict.fromkeys([r.QueueEvict, r.QueueRestore, r.Throttle, r.KernelLog], _YELLOW),
    **dict.fromkeys([r.Lost, r.Dropped, r.Notice], "1;35"),
    **dict.fromkeys([r.Migration, r.MigrateStart, r.MigrateEnd, r.Copy], _CYAN),
    **dict.fromkeys([r.PageFault, r.FaultStart, r.FaultEnd], "34"),
    **dict.fromkeys([r.Kernel, r.ApiCall], "32"),
}


@attrs.define
class Line:
    """One record, or the same one from several GPUs."""

    header: Header
    record: r.Record
    gpu_ids: list[int | None]


class Merger:
    """Folds the evictions, restores and stalls that each GPU reports into one line apiece."""

    def __init__(self) -> None:
        self._recent: dict[tuple[object, ...], list[Line]] = {}

    def line(self, header: Header, record: r.Record) -> Line | None:
        """A new line, or None if the record has joined an earlier one."""
        line = Line(header, record, [getattr(record, "gpu_id", None)])
        match record:
            case r.QueueEvict():
                key: tuple[object, ...] = header, record.pid, record.trigger
            case r.QueueRestore():
                key = header, record.pid, record.rescheduled
            case r.Stall():
                key = header, record.pid, record.triggers, record.outcome
            case _:
                return line
        if len(self._recent) >= MAX_NAMES:
            self._recent.clear()
        earlier = self._recent.setdefault(key, [])
        for old in earlier:
            if record.gpu_id not in old.gpu_ids and _are_together(old.record, record):
                old.gpu_ids.append(record.gpu_id)
                return None
        # Each GPU's descriptor is read in turn, so one may be many lines ahead of the next.
        earlier.append(line)
        del earlier[:-64]
        return line


def _are_together(first: r.Record, second: r.Record) -> bool:
    apart = (first.time_ns or 0) - (second.time_ns or 0)
    longer = (getattr(first, "duration_ns", 0) or 0) - (getattr(second, "duration_ns", 0) or 0)
    return max(abs(apart), abs(apart + longer)) <= TOGETHER_NS


@functools.lru_cache(maxsize=16)
def _clock(seconds: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def _when(header: Header, time_ns: int | None) -> str:
    if time_ns is None:
        return "?"
    unix_ns = header.unix_ns(time_ns)
    seconds, ns = divmod(time_ns if unix_ns is None else unix_ns, 10**9)
    return f"{seconds if unix_ns is None else _clock(seconds)}.{ns // 1000:06}"


@functools.lru_cache(maxsize=1024)
def _gpu_name(header: Header, gpu_id: int | None) -> str:
    if not gpu_id:
        return "?" if gpu_id is None else "host"
    for gpu in header.gpus:
        if gpu.gpu_id == gpu_id:
            name = "simulated" if gpu.simulated else gpu.architecture or gpu.name or "gpu"
            return f"{name}#{gpu_id}"
    return f"gpu#{gpu_id}"


class Formatter:
    def __init__(self, *, colour: bool) -> None:
        self._colour = colour
        self._names: OrderedDict[tuple[Header, int], str] = OrderedDict()
        self._shows_hosts = self._said_simulated = False

    def learn(self, batch: Batch) -> str:
        """Take the names in a batch. Returns what to print if it begins a trace."""
        header = batch.header
        for kind, column in (r.ProcessStart, "tid"), (r.TaskName, "tid"), (r.Process, "pid"):
            if table := batch.tables.get(kind):
                for number, name in zip(table.values(column), table.values("name"), strict=True):
                    self._names[header, number] = name or ""
        while len(self._names) > MAX_NAMES:
            self._names.popitem(last=False)
        self._shows_hosts |= header.host not in (None, os.uname().nodename)
        if not header.simulated or self._said_simulated:
            return ""
        self._said_simulated = True
        return self._paint("SIMULATED DATA: no real GPU made these events", _YELLOW) + "\n"

    def format(self, line: Line) -> str:
        header, record = line.header, line.record
        duration = ""
        if hasattr(record, "duration_ns"):
            duration = format_duration(record.duration_ns)
        text = details(record, functools.partial(_gpu_name, header))
        if len(text) > MAX_DETAILS:
            text = text[:MAX_DETAILS] + "..."
        host = f" {header.host or '?':<12}" if self._shows_hosts else ""
        rest = f"{self._gpus(line):<14} {self._process(line):<20} {duration:>7}  {text}"
        return (
            f"{self._paint(f'{_when(header, record.time_ns):>15}', _DIM)}{printable(host)} "
            f"{self._paint(f'{record.kind:<13}', _COLOURS.get(type(record)))} "
            f"{printable(rest.rstrip(' '))}\n"
        )

    def _paint(self, text: str, colour: str | None) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self._colour and colour else text

    def _gpus(self, line: Line) -> str:
        gpu_ids: Sequence[int | None] = line.gpu_ids
        if len(gpu_ids) > 1:
            return f"{len(gpu_ids)} {'sim. ' * line.header.simulated}GPUs"
        record = line.record
        gpu_id = gpu_ids[0] or getattr(record, "src_gpu_id", 0) or getattr(record, "dst_gpu_id", 0)
        return _gpu_name(line.header, gpu_id) if gpu_id else "-"

    def _process(self, line: Line) -> str:
        record = line.record
        if isinstance(record, r.VmFault | r.ProcessStart | r.ProcessEnd):
            return f"{printable(record.name)}[{record.tid}]"
        if (pid := getattr(record, "pid", None)) is None:
            return "-"
        return f"{printable(self._names.get((line.header, pid), ''))}[{pid}]"
