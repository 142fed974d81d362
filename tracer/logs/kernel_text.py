"""A saved kernel log, or a job's stderr, as `kernel_log` records.

Three steps follow each other.

1. Choosing lines. Only those with one of a few keywords are looked at, so the rest cost little.
   Every line is looked at near the start of the file, and for a while after one that matters and
   has no keyword: a paste may have lost the driver's prefixes, and `dmesg -H` needs every line
   for its clock.
2. Ordering. Lines are held back until their times and their order show whether the log is newest
   first. If it is, they are held to the end, or until there are too many, and then reversed.
3. Sorting into boots. Each boot of each host becomes a trace.
"""

from collections.abc import Iterator, Sequence

from tracer.logs import patterns, spellings, stacks
from tracer.logs.boots import Boot, starts_boot
from tracer.logs.lines import line_at, lines_with, skip_blank_lines
from tracer.logs.patterns import Pattern, Role
from tracer.logs.spellings import Line
from tracer.records import KernelLog, Lost
from tracer.records.batch import Batch
from tracer.records.header import Header

CLOSE_LOOK_LINES = 2000
MAX_UNDECIDED = 1000
MAX_REVERSED = 50_000
MAX_HOSTS = 1024
BATCH = 4096

_DECISIVE_VOTES = 8
_KEYWORDS = (*patterns.KERNEL_KEYWORDS, *patterns.RUNTIME_KEYWORDS, b"-- Boot ", b"-- Reboot")
_KEYWORD_TEXTS = tuple(keyword.decode() for keyword in _KEYWORDS)
# Other programs also print lines like these, so without a prefix they prove nothing.
_WEAK_ROLES = (Role.PROCESS, Role.VERSION, Role.DETAIL, Role.FRAME)
_RANKS = {id(pattern): rank for rank, pattern in enumerate(patterns.KERNEL)}


class KernelText:
    """Takes blocks of whole lines.

    `has_content` says that some line was worth keeping.
    """

    def __init__(self, name: str, beside: Sequence[Header]) -> None:
        self.has_content = False
        self._has_likely_line = self._has_sure_line = False
        self._kernel_lead = 0  # the lines with a kernel's prefix, less those with none
        self._name, self._beside = name, beside
        self._close_looks_left = CLOSE_LOOK_LINES
        self._last_unread: bytes | None = None
        self._has_runtime_line = False
        self._held: list[Line] = []
        self._votes = 0  # for oldest first, less those for newest first
        self._is_reversed: bool | None = None
        self._boots: dict[str | None, Boot] = {}  # the open one of each host
        self._boots_begun = self._waiting = 0
        self._ready: list[Batch] = []

    @property
    def recognised(self) -> bool:
        """Whether this is a kernel log, or has the runtime's messages.

        A job may also begin a line with a time in brackets, but not most of its lines.
        """
        return self._has_sure_line or (self._has_likely_line and self._kernel_lead > 0)

    @property
    def is_waiting(self) -> bool:
        """Whether lines are held back until their order is known."""
        return self.has_content and self._is_reversed is None and bool(self._held)

    @property
    def is_full(self) -> bool:
        """Whether enough records have gathered to be worth a batch."""
        return self._waiting >= BATCH

    def feed(self, block: bytes) -> None:
        """Take the next lines."""
        offset = self._look_closely(block, 0)
        for start in lines_with(block, _KEYWORDS, offset):
            if start >= offset:
                raw, offset = line_at(block, start)
                self._read(raw)
                offset = self._look_closely(block, offset)
        last = block[offset:].rstrip() if len(block) - offset < 4096 else block[-4096:].rstrip()
        if last:
            self._last_unread = last.rpartition(b"\n")[2]

    def _look_closely(self, block: bytes, offset: int) -> int:
        while self._close_looks_left:
            offset = skip_blank_lines(block, offset)
            if offset == len(block):
                break
            self._close_looks_left -= 1
            raw, offset = line_at(block, offset)
            self._read(raw)
        return offset

    def _read(self, raw: bytes) -> None:
        self._last_unread = None
        line = spellings.parse(raw)
        if line is None:
            return
        line.is_kept = self._is_worth_keeping(line)
        if not line.is_kept and line.origin not in ("kernel", "boot"):
            self._kernel_lead -= 1
            return
        # A line like the kernel's first is also in /proc/version, and proves nothing by itself.
        if line.origin != "boot" and not (line.origin == "bare" and starts_boot(line)):
            self._has_likely_line = True
            self._has_sure_line |= line.is_kept or line.host is not None
            self._kernel_lead += 1
            self.has_content |= line.is_kept
        self._has_runtime_line |= line.origin == "runtime"
        lacks_keyword = line.is_kept and not any(word in line.text for word in _KEYWORD_TEXTS)
        is_crash = line.message is not None and line.message.pattern.id == "driver-crash"
        if lacks_keyword or is_crash or line.delta_ns is not None:
            self._close_looks_left = CLOSE_LOOK_LINES
        self._order(line)

    def _is_worth_keeping(self, line: Line) -> bool:
        pattern = line.message.pattern if line.message else None
        is_weak = pattern is not None and (
            pattern.role in _WEAK_ROLES or pattern.id == "driver-crash"
        )
        if line.origin == "runtime":
            return self._has_runtime_line or not is_weak
        if line.origin == "kernel":
            return line.message is not None or patterns.is_from_driver(line.text)
        is_likely = self._has_likely_line
        if patterns.pci_address(line.text) or line.text.startswith("amdgpu: "):
            return line.message is not None or is_likely or line.text.startswith("amdgpu ")
        if line.message and "command_line" in line.message.fields:
            return "BOOT_IMAGE=" in line.text or "root=" in line.text  # and so not a job's own
        return line.message is not None and (is_likely or not is_weak or starts_boot(line))

    def _order(self, line: Line) -> None:
        if self._is_reversed is False:
            self._place(line)
            return
        if self._held and self._is_reversed is None:
            self._votes += _vote(self._held[-1], line)
        self._held.append(line)
        is_decided = abs(self._votes) >= _DECISIVE_VOTES or len(self._held) >= MAX_UNDECIDED
        if self._is_reversed is None and is_decided:
            self._is_reversed = self._votes < 0
        if self._is_reversed is False or len(self._held) >= MAX_REVERSED:
            self._release()

    def _release(self) -> None:
        held, self._held = self._held, []
        if self._is_reversed:
            held.reverse()
        for line in _kernel_first(held):
            self._place(line)

    def _place(self, line: Line) -> None:
        if line.origin == "boot":
            self._finish_boots()
            return
        host = line.host
        if host is None and line.origin != "kernel" and self._boots:
            host = next(reversed(self._boots))
        boot = self._boots.get(host)
        if boot and not boot.goes_on_with(line):
            if not line.is_kept:
                return
            self._ready += self._boots.pop(host).finish()
            boot = None
        if boot is None:
            if len(self._boots) >= MAX_HOSTS:
                self._finish_boots()
            self._boots_begun += 1
            boot = self._boots[host] = Boot(line, self._name, self._boots_begun, self._beside)
        boot.add(line)
        self._waiting += line.is_kept

    def _finish_boots(self, *, complete: bool = True) -> None:
        for boot in self._boots.values():
            self._ready += boot.finish(complete=complete)
        self._boots.clear()

    def settle(self) -> None:
        """Wait no longer to learn the order, unless the log already looks newest first."""
        if self.is_waiting and self._votes > -_DECISIVE_VOTES // 2:
            self._is_reversed = False
            self._release()

    def gap(self) -> None:
        """Note that lines are missing here."""
        for boot in self._boots.values():
            boot.records.append(Lost(time_ns=None, where="file", kinds=(KernelLog.kind,)))

    def take(self) -> Iterator[Batch]:
        """Yield the records that are ready."""
        ready, self._ready, self._waiting = self._ready, [], 0
        yield from ready
        for boot in self._boots.values():
            if boot.records:
                yield from boot.take()

    def finish(self, *, complete: bool) -> Iterator[Batch]:
        """Yield the rest, and the end of every trace."""
        if self._last_unread:  # for the time at which the log ends
            line = spellings.parse(self._last_unread)
            if line and line.origin == "kernel":
                self._order(line)
        if self._is_reversed is None:
            self._is_reversed = self._votes < 0 or (not self._votes and _is_upside_down(self._held))
        self._release()
        self._finish_boots(complete=complete)
        yield from self.take()


def _kernel_first(lines: list[Line]) -> list[Line]:
    """A paste may begin with the job's error, and that belongs to the boot which follows it."""
    for number, line in enumerate(lines):
        if line.origin == "kernel":
            return [line, *lines[:number], *lines[number + 1 :]]
        if line.origin != "runtime" or line.wall is not None:
            break
    return lines


def _is_upside_down(lines: list[Line]) -> bool:
    """Whether these are a stack, and then the line that it belongs under."""
    known = [line.message.pattern for line in lines if line.message]
    if not known or known[0].role is not Role.FRAME:
        return False
    return known[-1].role is Role.OCCURS and known[-1].id in stacks.IDS


def _vote(first: Line, second: Line) -> int:
    """Return 1 if two neighbours look oldest first, -1 if newest first, and else 0."""
    later = 0
    if first.host == second.host:
        if first.boot_ns is not None and second.boot_ns is not None:
            later = second.boot_ns - first.boot_ns
        elif first.wall and second.wall and first.wall.month == second.wall.month:
            later = second.wall.ns_after(first.wall)
    if second.delta_ns:
        later = second.delta_ns
    if not later and first.message and second.message:
        later = _order_in_table(first.message.pattern, second.message.pattern)
    return (later > 0) - (later < 0)


def _order_in_table(one: Pattern, other: Pattern) -> int:
    """The table lists the messages of one incident in the order in which they are printed."""
    roles = {one.role, other.role}
    # In a burst, a first line stands next to the last line of the occurrence before it.
    is_ambiguous = Role.OCCURS in roles and Role.PROCESS not in roles
    if one.id is None or one.id != other.id or is_ambiguous:
        return 0
    return _RANKS.get(id(other), 0) - _RANKS.get(id(one), 0)
