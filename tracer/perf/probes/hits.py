"""What a probe's samples hold, and decoding them. No descriptors and no clock."""

import enum
import struct
import time
from typing import NamedTuple

from tracer.perf import decoder, syscall

USER_STACK_BYTES = 8192
# What a notifier's probe fetches, after the fields that every probe has: the first and last
# address that the GPU has, the start and end of the change, and the victim's pid or 0.
NOTIFIER_FIELDS = struct.Struct("=16xQQQQi")

# perf's numbers for the x86-64 registers that are sampled, in the order of a sample. Those of
# user mode are the ones that a call preserves, each with its number in DWARF.
_ARGUMENT_REGISTERS = (3, 4, 5)  # dx, si, di
_USER_REGISTERS = {1: 3, 6: 6, 7: 7, 8: 16, 20: 12, 21: 13, 22: 14, 23: 15}
_ABI_64 = 2

_HEADER = struct.Struct("=IHH")
_START = struct.Struct("=iiQQ")  # pid, tid, time, and the depth of the call chain
_WORD = struct.Struct("=Q")
_USER_WORDS = struct.Struct(f"={len(_USER_REGISTERS)}Q")
_ARGUMENT_WORDS = struct.Struct(f"={len(_ARGUMENT_REGISTERS)}Q")


class Point(enum.Enum):
    """Where a probe sits, which is what a hit of it means."""

    EVICTION = "the driver is about to report an eviction on one GPU"
    TIMER = "delayed work is being queued, which may be the restore after an eviction"
    WAIT = "a task waits for a process's buffers, which has a worker evict that process"
    MOVE = "a buffer is being moved, perhaps to make room for another"
    INVALIDATION = "memory that a GPU has mapped is being changed"


class UserState(NamedTuple):
    """A task's registers in user mode, by their numbers in DWARF, and the top of its stack."""

    registers: dict[int, int]
    stack: bytes


class Hit(NamedTuple):
    """One sample. `chain` is the kernel's stack as raw addresses.

    `arguments` are the probed function's first three, and `fields` what a definition fetched.
    `user` is None for a kernel thread. A task in another pid namespace has the pid 0.
    """

    time_ns: int
    point: Point
    pid: int
    tid: int
    chain: bytes
    arguments: tuple[int, ...] = ()
    fields: bytes = b""
    user: UserState | None = None


def mode(*, arguments: bool = False, fields: bool = False, user: bool = False) -> syscall.Mode:
    """Return how to open a probe so that its hits have those parts."""
    sample_type = syscall.TID | syscall.TIME | syscall.CALLCHAIN
    if arguments:
        sample_type |= syscall.REGS_INTR
    if fields:
        sample_type |= syscall.RAW
    if user:
        sample_type |= syscall.REGS_USER | syscall.STACK_USER
    return syscall.Mode(
        flags=syscall.USE_CLOCKID | syscall.EXCLUDE_CALLCHAIN_USER,
        sample_type=sample_type,
        period=1,
        clock=time.CLOCK_MONOTONIC,  # the kernel refuses CLOCK_BOOTTIME for a probe
        user_registers=sum(1 << number for number in _USER_REGISTERS) if user else 0,
        user_stack_bytes=USER_STACK_BYTES if user else 0,
        kernel_registers=sum(1 << number for number in _ARGUMENT_REGISTERS) if arguments else 0,
    )


class Decoded(NamedTuple):
    """`has_gap` says that the ring overflowed, or held something that is not a record."""

    hits: list[Hit]
    has_gap: bool


def decode(data: bytes, point: Point, sample_type: int, offset_ns: int) -> Decoded:
    """Decode whole records of one ring, whose clock is `offset_ns` behind ours."""
    hits: list[Hit] = []
    has_gap = False
    at = 0
    try:
        while at < len(data):
            kind, _, size = _HEADER.unpack_from(data, at)
            if not _HEADER.size <= size <= len(data) - at:
                return Decoded(hits, has_gap=True)
            if kind == decoder.SAMPLE:
                body = data[at + _HEADER.size : at + size]
                hits.append(_hit(body, point, sample_type, offset_ns))
            has_gap |= kind in (decoder.LOST, decoder.THROTTLE)
            at += size
    except (struct.error, OverflowError):
        has_gap = True
    return Decoded(hits, has_gap)


def _hit(body: bytes, point: Point, sample_type: int, offset_ns: int) -> Hit:
    pid, tid, time_ns, depth = _START.unpack_from(body)
    at = _START.size + 8 * depth
    chain = body[_START.size : at]
    fields = b""
    user = None
    arguments: tuple[int, ...] = ()
    if sample_type & syscall.RAW:
        (length,) = struct.unpack_from("=I", body, at)
        fields = body[at + 4 : at + 4 + length]
        at += 4 + length
    if sample_type & syscall.REGS_USER:
        user, at = _user_state(body, at)
    if sample_type & syscall.REGS_INTR:
        arguments = _ARGUMENT_WORDS.unpack_from(body, at + _WORD.size)[::-1]
    return Hit(time_ns + offset_ns, point, pid, tid, chain, arguments, fields, user)


def _user_state(body: bytes, at: int) -> tuple[UserState | None, int]:
    """Return the registers and stack that begin at `at`, and where they end."""
    (abi,) = _WORD.unpack_from(body, at)
    at += _WORD.size
    registers = {}
    if abi == _ABI_64:
        values = _USER_WORDS.unpack_from(body, at)
        registers = dict(zip(_USER_REGISTERS.values(), values, strict=True))
    if abi:
        at += _USER_WORDS.size
    (room,) = _WORD.unpack_from(body, at)
    at += _WORD.size
    stack = b""
    if room:
        (filled,) = _WORD.unpack_from(body, at + room)
        stack = body[at : at + min(filled, room)]
        at += room + _WORD.size
    return UserState(registers, stack) if abi else None, at
