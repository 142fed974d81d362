"""A ring's bytes in, records out. No descriptors and no clock.

A storm is a long run of samples of one size, so each of its columns is cut out with a single
strided slice. Only call chains and tracepoints' fields cost Python's time for each sample.
"""

import mmap
import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from tracer.perf import syscall
from tracer.perf.tracepoints import Format
from tracer.records import Lost, Mapping, Record, Sample, TaskName
from tracer.records.table import Column, Table, Texts
from tracer.text import decode

LOST, COMM, THROTTLE, FORK, SAMPLE, MMAP2 = 2, 3, 5, 7, 9, 10
# Every sample has these. With sample_id_all, every other record then ends with its time.
BASE = syscall.IP | syscall.TID | syscall.TIME

_HEADER = struct.Struct("=IHH")
_MMAP2 = struct.Struct("=iiQQQB3x20sII")
_BY_EXEC, _HAS_BUILD_ID = 1 << 13, 1 << 14
_TRAILER = 16  # the pid, tid and time that end each record but a sample
_ANONYMOUS = "//anon"
# Where a sample's fields are, in 8-byte words.
_IP_WORD, _IDS_WORD, _TIME_WORD, _ADDRESS_WORD = 1, 2, 3, 4
_NULL = (1 << 64) - 1
# The top values in a call chain are markers such as "user mode from here on".
_FIRST_MARKER = (1 << 64) - 4095
_FIRST_WINDOW = 64


class Layout(NamedTuple):
    """What one event's rings hold. `names` are all of the sampled events, and `code` this one's."""

    names: Sequence[str]
    code: int
    sample_type: int
    # A fault may be at address 0. For other events 0 means that there was no address.
    zero_is_address: bool = False
    format: Format | None = None
    kinds: tuple[str, ...] = (Sample.kind,)


def _shifted(times: bytes, offset_ns: int) -> bytes:
    """Add an offset, which must not be negative, to each 64-bit time in a column.

    Both columns are taken as one long integer each, so that it is one addition and no loop.
    """
    offsets = offset_ns.to_bytes(8, "little") * (len(times) // 8)
    total = int.from_bytes(times, "little") + int.from_bytes(offsets, "little")
    return total.to_bytes(len(times) + 1, "little")[:-1]


def _ids(pairs: bytes) -> tuple[bytes, bytes]:
    """Split a column of pid and tid pairs into a column of each."""
    count = len(pairs) // 8
    if pairs == pairs[:8] * count:  # a storm usually comes from one thread
        return pairs[:4] * count, pairs[4:8] * count
    halves = array("i", pairs)
    return halves[0::2].tobytes(), halves[1::2].tobytes()


def _run_length(data: bytes, at: int, size: int) -> int:
    """Count the samples of one size that follow each other from `at`.

    It looks at the first byte of where each record would begin, a growing window at a time.
    """
    count, window, most = 0, _FIRST_WINDOW, (len(data) - at) // size
    while count < most:
        window = min(window, most - count)
        types = data[at + count * size : at + (count + window) * size : size]
        if types != bytes([SAMPLE]) * window:
            return count + window - len(types.lstrip(bytes([SAMPLE])))
        count, window = count + window, window * 16
    return count


def _mapping(time_ns: int, misc: int, body: bytes) -> Mapping:
    pid, _, address, size, offset, id_size, build_id, protection, flags = _MMAP2.unpack_from(body)
    path = decode(body[_MMAP2.size :].partition(b"\0")[0])
    allowed = (letter if protection & (1 << bit) else "-" for bit, letter in enumerate("rwx"))
    is_file = path.startswith("/") and path != _ANONYMOUS
    return Mapping(
        time_ns=time_ns,
        pid=pid,
        address=address,
        size_bytes=size,
        # For memory that is no file's, the kernel gives the address again.
        offset_bytes=offset if is_file else 0,
        permissions="".join(allowed) + ("s" if flags & mmap.MAP_SHARED else "p"),
        path=None if path == _ANONYMOUS else path,
        build_id=(build_id[:id_size].hex() or None) if misc & _HAS_BUILD_ID else None,
    )


def _task_name(time_ns: int, misc: int, body: bytes) -> TaskName:
    pid, tid = struct.unpack_from("=ii", body)
    name = decode(body[8:].partition(b"\0")[0])
    cause = "exec" if misc & _BY_EXEC else "rename"
    return TaskName(time_ns=time_ns, pid=pid, tid=tid, name=name, cause=cause)


class Fork(NamedTuple):
    """A new thread or process. Its name is its parent's, which another ring may have told."""

    time_ns: int
    pid: int
    parent_pid: int
    tid: int
    parent_tid: int


class Decoded(NamedTuple):
    """What one helping of a ring held. `others` are mappings, names and losses."""

    samples: Table | None
    others: list[Record]
    forks: list[Fork]


class Decoder:
    """Decodes the ring of one event on one CPU. `lost` is the total that the ring has reported."""

    def __init__(self, layout: Layout, cpu: int) -> None:
        self.lost = 0
        self._layout, self._cpu = layout, cpu
        fixed = layout.sample_type & (BASE | syscall.ADDR | syscall.PERIOD)
        self._size = 8 + 8 * fixed.bit_count()
        self._varies = layout.sample_type & (syscall.CALLCHAIN | syscall.RAW)

    def gap(self, time_ns: int, count: int | None, where: str = "perf") -> Lost:
        return Lost(time_ns=time_ns, where=where, count=count, kinds=self._layout.kinds)

    def decode(self, data: bytes, now_ns: int, offset_ns: int = 0) -> Decoded:
        """Decode whole records, whose times are `offset_ns` behind ours.

        Decoding stops at any damage, which is reported as a `Lost` at `now_ns`.
        """
        found = Decoded(None, [], [])
        # Of each sample: its fields of fixed size, and the values that follow them.
        heads: list[bytes] = []
        tails: dict[str, list[Any]] = {"callchain": [], "fields": []}
        at, throttled = 0, False
        try:
            while at < len(data):
                kind, misc, size = _HEADER.unpack_from(data, at)
                if not 8 <= size <= len(data) - at or size % 8:
                    raise ValueError("not a record's size")
                if kind == SAMPLE:
                    size = self._take_samples(data, at, size, heads, tails)
                elif kind in (LOST, COMM, FORK, MMAP2) or (kind == THROTTLE and not throttled):
                    throttled |= kind == THROTTLE
                    self._take_other(kind, misc, data[at + 8 : at + size], offset_ns, found)
                at += size
        except (ValueError, struct.error):
            found.others.append(self.gap(now_ns, None))
        if not heads:
            return found
        return found._replace(samples=self._table(b"".join(heads), tails, offset_ns))

    def _take_samples(
        self, data: bytes, at: int, size: int, heads: list[bytes], tails: dict[str, list[Any]]
    ) -> int:
        """Take one sample, or a whole run of them, and return the bytes used."""
        if size < self._size or (size > self._size and not self._varies):
            raise ValueError("not this event's sample")
        if not self._varies:
            size *= _run_length(data, at, size)
            heads.append(data[at : at + size])
            return size
        rest, chain, fields = data[at + self._size : at + size], None, None
        if self._varies & syscall.CALLCHAIN:
            (depth,) = struct.unpack_from("=Q", rest)
            entries = struct.unpack_from(f"={min(depth, len(rest))}Q", rest, 8)
            chain = tuple([ip for ip in entries if ip < _FIRST_MARKER])
            rest = rest[8 + 8 * depth :]
        if self._layout.format:
            (length,) = struct.unpack_from("=I", rest)
            fields = self._layout.format.decode(rest[4 : 4 + length])
        heads.append(data[at : at + self._size])
        tails["callchain"].append(chain)
        tails["fields"].append(fields)
        return size

    def _take_other(self, kind: int, misc: int, body: bytes, offset_ns: int, to: Decoded) -> None:
        time_ns = struct.unpack("=q", body[-8:])[0] + offset_ns
        if not 0 <= time_ns < 1 << 63:
            raise ValueError("not a time")
        body = body[:-_TRAILER]
        if kind == LOST:
            _, count = struct.unpack_from("=Qq", body)
            if count < 0:
                raise ValueError("not a count")
            self.lost += count
            to.others.append(self.gap(time_ns, count))
        elif kind == THROTTLE:  # sampling pauses, and nobody counts what it misses
            to.others.append(self.gap(time_ns, None, "perf_throttle"))
        elif kind == FORK:
            to.forks.append(Fork(time_ns, *struct.unpack_from("=iiii", body)))
        else:
            to.others.append((_mapping if kind == MMAP2 else _task_name)(time_ns, misc, body))

    def _table(self, heads: bytes, tails: dict[str, list[Any]], offset_ns: int) -> Table:
        layout, step = self._layout, self._size // 8
        words = array("Q", heads)
        count = len(words) // step
        times = words[_TIME_WORD::step].tobytes()
        pids, tids = _ids(words[_IDS_WORD::step].tobytes())
        columns: dict[str, Column] = {
            "time_ns": _shifted(times, offset_ns) if offset_ns else times,
            "event": Texts(struct.pack("=I", layout.code) * count, layout.names),
            "pid": pids,
            "tid": tids,
            "cpu": struct.pack("=I", self._cpu) * count,
            "ip": words[_IP_WORD::step].tobytes(),
        }
        if layout.sample_type & syscall.ADDR:
            addresses = words[_ADDRESS_WORD::step]
            if not layout.zero_is_address:
                addresses = array("Q", [address or _NULL for address in addresses])
            columns["address"] = addresses.tobytes()
        return Table(Sample, count, columns | tails if self._varies else columns)
