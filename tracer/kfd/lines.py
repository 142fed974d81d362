"""The driver's line formats, in every generation's spelling. This is the readable reference.

Stable updates change the formats without raising the driver's version, so every spelling is
accepted on every line. c/decode.c does the work of `TimedLines`, and a test keeps them equal.
"""

import re
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from tracer import records
from tracer.records import Record
from tracer.records.schema import CODES, fields
from tracer.text import decode

MAX_NAME = 15  # bytes, of a task
# The greatest value of each type of column.
_I16, _I32, _U32, _I64, _U64 = 2**15 - 1, 2**31 - 1, 2**32 - 1, 2**63 - 1, 2**64 - 1
_NO_ERROR = -(2**31)  # the column's null


def _pattern(text: str) -> re.Pattern[bytes]:
    """Compile a pattern in which D captures a decimal number, and X a hexadecimal one."""
    parts = {"D": r"(\d{1,19})", "X": "([0-9a-f]{1,16})"}
    return re.compile(re.sub("[DX]", lambda found: parts[found[0]], text).encode(), re.DOTALL)


def _within(value: int, most: int) -> int:
    if abs(value) > most:
        raise OverflowError
    return value


class _Format(NamedTuple):
    """A kind of timed line: its pattern, and the field that each of its groups fills."""

    kind: type[Record]
    pattern: re.Pattern[bytes]
    fields: tuple[str, ...]


def _timed(event_id: str, kind: type[Record], rest: str, names: str) -> dict[int, _Format]:
    """`rest` is the line after its id, time and pid, and `names` the fields in that."""
    pattern = _pattern(f"{event_id} D -D {rest}")
    return {ord(event_id): _Format(kind, pattern, ("time_ns", "pid", *names.split()))}


# By a line's first byte.
_TIMED = {
    **_timed(
        "5",
        records.MigrateStart,
        r"@X\(X\) X->X X:X D",
        "address size_bytes src_gpu_id dst_gpu_id prefetch_gpu_id preferred_gpu_id trigger",
    ),
    **_timed(
        "6",
        records.MigrateEnd,
        r"@X\(X\) X->X D(?: (-?\d{1,19}))?",
        "address size_bytes src_gpu_id dst_gpu_id trigger error",
    ),
    **_timed("7", records.FaultStart, r"@X\(X\) ([RW])", "address gpu_id access"),
    **_timed("8", records.FaultEnd, r"@X\(X\) ([MU])", "address gpu_id resolution"),
    **_timed("9", records.QueueEvict, "X D", "gpu_id trigger"),
    # A real restore ends in nothing, a NUL or 0. Only R means that it was put off.
    **_timed("a", records.QueueRestore, r"X(?: (?:(R)|[0\0])?)?", "gpu_id rescheduled"),
    **_timed("b", records.Unmap, r"@X\(X\) X D", "address size_bytes gpu_id trigger"),
}
# The order of the native decoder's tables, and of each one's columns.
TIMED_COLUMNS = {each.kind: each.fields for each in _TIMED.values()}
_START = re.compile(rb"(?<![0-9A-Za-z])[5-9ab](?= \d)")
_COMMENT = re.compile(rb"[ \t]*(?:#|//|[^ \t!-~])")  # or something invisible before one


def _converters(page_size: int) -> dict[str, Callable[[Any], int]]:
    def pages(text: bytes) -> int:
        return _within(int(text, 16) * page_size, _U64)

    def gpu(text: bytes) -> int:
        return _within(int(text, 16), _U32)

    gpus = "gpu_id", "src_gpu_id", "dst_gpu_id", "prefetch_gpu_id", "preferred_gpu_id"
    return dict.fromkeys(gpus, gpu) | {
        "time_ns": lambda text: _within(int(text), _I64),
        "pid": lambda text: _within(int(text), _I32),
        "address": pages,
        "size_bytes": pages,
        "trigger": lambda text: _within(int(text), _I16),
        "error": lambda text: _NO_ERROR if text is None else _within(int(text), _I32),
        "access": b"RW".index,
        "resolution": b"MU".index,
        "rescheduled": bool,
    }


class Timed(NamedTuple):
    """One decoded line."""

    kind: type[Record]
    row: list[int]  # as in TIMED_COLUMNS, so the time is first
    start: int  # where the logger's prefix ends


class TimedLines:
    """Collects the lines that carry a time, which are nearly all of them, as columns.

    With `prefixed`, a line may follow other text. `feed` leaves to its caller one that may be
    commented out, or is short enough to be a task's name.
    """

    def __init__(self, page_size: int, prefixed: bool, codes: bytes) -> None:
        converters = _converters(page_size)
        self._converters = {k: [converters[n] for n in TIMED_COLUMNS[k]] for k in TIMED_COLUMNS}
        self._prefixed = prefixed
        self._codes = dict(zip(TIMED_COLUMNS, codes, strict=True))
        self._rows: dict[type[Record], list[list[int]]] = {kind: [] for kind in TIMED_COLUMNS}
        self._order = bytearray()
        self._latest_ns = -1

    def match(self, line: bytes) -> Timed | None:
        """Decode a line, without its newline. Return None if it is no timed line."""
        timed = self._match_at(line, 0)
        if timed or not self._prefixed:
            return timed
        for start in _START.finditer(line):
            timed = self._match_at(line, start.start())
            if timed:
                return timed
        return None

    def _match_at(self, line: bytes, start: int) -> Timed | None:
        if not line or line[start] not in _TIMED:
            return None
        kind, pattern, _ = _TIMED[line[start]]
        found = pattern.fullmatch(line, start)
        if not found:
            return None
        pairs = zip(self._converters[kind], found.groups(), strict=True)
        try:
            return Timed(kind, [convert(text) for convert, text in pairs], start)
        except OverflowError:
            return None

    def feed(self, data: bytes, offset: int) -> int:
        """Take whole lines from `offset` on. Return where the first other line begins."""
        while (end := data.find(b"\n", offset)) >= 0:
            timed = self.match(data[offset:end])
            if timed is None:
                break
            is_doubtful = end - offset - timed.start <= MAX_NAME or _COMMENT.match(data, offset)
            if timed.start and is_doubtful:
                break
            self._rows[timed.kind].append(timed.row)
            self._order.append(self._codes[timed.kind])
            self._latest_ns = max(self._latest_ns, timed.row[0])
            offset = end + 1
        return offset

    def mark(self, code: int) -> None:
        """Keep a place in the order for a record of another kind."""
        self._order.append(code)

    def count(self) -> int:
        """Return how many records have been gathered."""
        return len(self._order)

    def latest_ns(self) -> int:
        """Return the greatest time so far, or -1."""
        return self._latest_ns

    def take(self) -> tuple[bytes, list[tuple[bytes, ...] | None]]:
        """Return the order, and the columns of each kind that has any. Then start afresh."""
        tables: list[tuple[bytes, ...] | None] = []
        for kind, rows in self._rows.items():
            codes = [fields(kind)[name].code for name in TIMED_COLUMNS[kind]]
            columns = map(array, codes, zip(*rows, strict=True))
            tables.append(tuple(column.tobytes() for column in columns) or None)
            rows.clear()
        order, self._order = bytes(self._order), bytearray()
        return order, tables


TIMED_CODES = bytes(CODES[kind] for kind in TIMED_COLUMNS)

_THROTTLE_BITS = {
    first + index: name
    for first, names in {
        0: "PPT0 PPT1 PPT2 PPT3 SPL FPPT SPPT SPPT_APU",
        16: "TDC_GFX TDC_SOC TDC_MEM TDC_VDD TDC_CVIP EDC_CPU EDC_GFX APCC",
        32: "TEMP_GPU TEMP_CORE TEMP_MEM TEMP_EDGE TEMP_HOTSPOT TEMP_SOC TEMP_VR_GFX TEMP_VR_SOC",
        40: "TEMP_VR_MEM0 TEMP_VR_MEM1 TEMP_LIQUID0 TEMP_LIQUID1",
        44: "VRHOT0 VRHOT1 PROCHOT_CPU PROCHOT_GFX",
        56: "PPM FIT",
    }.items()
    for index, name in enumerate(names.split())
}
# One driver gave the drop report id c. There its first field is too long for a thread id.
_DROPPED = _pattern(r"(?:e |c (?=\d{9}))D -D D")
_THROTTLE = _pattern("2 X:X")
_RESET = _pattern("([34]) ([0-9a-f]{1,8})(?: (.*))?")
_TASK = _pattern(rf"(?:(1) ([0-9a-f]{{1,8}}):|([cd]) ([0-9a-f]{{1,8}})(?: |\Z))(.{{0,{MAX_NAME}}})")
_TASK_KINDS = {b"1": records.VmFault, b"c": records.ProcessStart, b"d": records.ProcessEnd}


def decode_rare(line: bytes, gpu_id: int | None, time_ns: int | None) -> Record | None:
    """Decode a line that `TimedLines` does not take. Most say neither their GPU nor their time."""
    if found := _DROPPED.fullmatch(line):
        time_ns, pid, count = map(int, found.groups())
        if max(time_ns, count) <= _I64 and pid <= _I32:
            return records.Dropped(time_ns=time_ns, pid=pid, count=count)
    elif found := _THROTTLE.fullmatch(line):
        bits, count = int(found[1], 16), int(found[2], 16)
        set_bits = [bit for bit in range(64) if bits & (1 << bit)]
        reasons = tuple(_THROTTLE_BITS.get(bit, f"unknown_{bit}") for bit in set_bits)
        return records.Throttle(time_ns=time_ns, gpu_id=gpu_id, reasons=reasons, count=count)
    elif found := _RESET.fullmatch(line):
        reset = records.ResetStart if found[1] == b"3" else records.ResetEnd
        cause = decode(found[3] or b"").strip("\0 ") or None
        return reset(time_ns=time_ns, gpu_id=gpu_id, sequence=int(found[2], 16), cause=cause)
    elif found := _TASK.fullmatch(line):
        # A VM fault's id and thread are in the first two groups, and the others' in the next two.
        task = _TASK_KINDS[found[1] or found[3]]
        tid = int(found[2] or found[4], 16)
        return task(time_ns=time_ns, gpu_id=gpu_id, tid=tid, name=decode(found[5]))
    return None
