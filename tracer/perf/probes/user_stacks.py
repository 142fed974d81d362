"""Unwinding the copy of a user stack that came with a hit.

Reading a process's mappings waits for its locks, and its files may be on a slow disk, so this
runs on a worker thread. What is learned of a process or a file is remembered, so that repeated
stalls cost little and the last ones of a job can be unwound after it has exited.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tracer.host import procfs
from tracer.host.binaries import open_binary
from tracer.perf.probes import eh_frame
from tracer.perf.probes.eh_frame import RETURN_ADDRESS, STACK_POINTER
from tracer.perf.probes.elf_file import ElfFile
from tracer.perf.probes.hits import UserState
from tracer.text import decode

MAX_FRAMES = 32
MAX_PROCESSES = 64
MAX_STEPS = 16384  # that are remembered, of all files
MAX_REGIONS = 8192  # of code, in one process
# Mappings are read again after this long, since a library or the whole program may be replaced.
MAPPINGS_SECONDS = 2.0


class Region(NamedTuple):
    """One line of /proc/PID/maps. `identity` is the file's device and inode."""

    start: int
    end: int
    offset: int
    path: str
    identity: tuple[bytes, int]


class Frame(NamedTuple):
    """One call in progress. `address` is where it is in its process, and `offset` in its file.

    `image_address` is the same place as the file numbers it. `registers` are those that are known
    in this frame, and `memory` is its part of the stack.
    """

    address: int
    region: Region | None = None
    offset: int = 0
    image_address: int | None = None
    build_id: str | None = None
    registers: tuple[int, ...] = ()
    memory: bytes = b""


class _Step(NamedTuple):
    """What a file says about one instruction."""

    image_address: int
    build_id: str | None
    rule: eh_frame.Rule | None


def regions(pid: int, *, only_code: bool) -> Iterator[Region]:
    """Yield a process's mappings: none, if it has exited or we may not look."""
    rest = b""
    with contextlib.suppress(OSError):
        for chunk in procfs.chunks(f"/proc/{pid}/maps", procfs.PAGE):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                span, permissions, offset, device, inode, *path = line.split(None, 5)
                if b"x" in permissions or not only_code:
                    start, end = (int(address, 16) for address in span.split(b"-"))
                    name = decode(path[0]) if path else ""
                    yield Region(start, end, int(offset, 16), name, (device, int(inode)))


@contextlib.contextmanager
def open_region(pid: int, region: Region) -> Iterator[ElfFile]:
    """Open the file that a process has mapped. Raises OSError or ValueError."""
    try:
        # This is the very file, even if it was deleted or lies in a container.
        fd = open_binary(f"/proc/{pid}/map_files/{region.start:x}-{region.end:x}")
    except OSError:
        root = f"/proc/{pid}/root"
        fd = open_binary(root + region.path if os.path.exists(root) else region.path)
        if os.fstat(fd).st_ino != region.identity[1]:
            os.close(fd)
            raise ValueError("the file has been replaced") from None
    try:
        yield ElfFile(fd)
    finally:
        os.close(fd)


class Unwinder:
    """Unwinds the stacks of any processes. One thread at a time may use it."""

    def __init__(self) -> None:
        self._code: dict[int, tuple[float, list[Region]]] = {}
        self._steps: dict[tuple[object, str, int], _Step] = {}

    def unwind(self, pid: int, state: UserState) -> list[Frame]:
        """Return the frames, innermost first, as far as the copy and the files' tables go."""
        registers = dict(state.registers)
        if not registers:  # a 32-bit program
            return []
        base = registers[STACK_POINTER]
        frames: list[Frame] = []
        while len(frames) < MAX_FRAMES and registers.get(RETURN_ADDRESS):
            address = registers[RETURN_ADDRESS]
            # A return address lies just after its call, which may be the last thing in a function.
            back = 1 if frames else 0
            region = self._region(pid, address - back)
            if region is None:
                return frames or [Frame(address)]
            frame = Frame(address, region, address - region.start + region.offset)
            step = self._step(pid, region, frame.offset - back)
            if step is None:
                return [*frames, frame]
            caller = _caller(registers, step.rule, state.stack, base)
            end = caller.get(STACK_POINTER, base) - base
            frames.append(
                frame._replace(
                    image_address=step.image_address + back,
                    build_id=step.build_id,
                    registers=tuple(registers.values()),
                    memory=state.stack[registers[STACK_POINTER] - base : end],
                )
            )
            registers = caller
        return frames

    def _region(self, pid: int, address: int) -> Region | None:
        read_at, code = self._code.get(pid, (0.0, []))
        found = _holder(code, address)
        age = time.monotonic() - read_at
        if not code or age > (MAPPINGS_SECONDS if found else MAPPINGS_SECONDS / 20):
            code = list(islice(regions(pid, only_code=True), MAX_REGIONS)) or code
            self._code.pop(pid, None)
            self._code[pid] = time.monotonic(), code
            if len(self._code) > MAX_PROCESSES:
                del self._code[next(iter(self._code))]
            found = _holder(code, address)
        return found

    def _step(self, pid: int, region: Region, offset: int) -> _Step | None:
        key = region.identity, region.path, offset
        if key not in self._steps and region.path.startswith("/"):
            if len(self._steps) >= MAX_STEPS:
                self._steps.clear()
            with contextlib.suppress(OSError, ValueError), open_region(pid, region) as elf:
                address = elf.address_of(offset)
                self._steps[key] = _Step(address, elf.build_id(), None)
                self._steps[key] = self._steps[key]._replace(rule=eh_frame.find_rule(elf, address))
        return self._steps.get(key)


def _holder(code: list[Region], address: int) -> Region | None:
    return next((region for region in code if region.start <= address < region.end), None)


def _caller(
    registers: dict[int, int], rule: eh_frame.Rule | None, stack: bytes, base: int
) -> dict[int, int]:
    """Return the caller's registers, or none. `stack` is a copy of the memory from `base` on."""
    if rule is None or rule.register is None or rule.register not in registers:
        return {}
    stack_pointer = registers[rule.register] + rule.offset
    if stack_pointer <= registers[STACK_POINTER]:
        return {}
    caller = dict(registers)
    del caller[RETURN_ADDRESS]
    for register, distance in rule.saved.items():
        caller.pop(register, None)
        if distance is not None:
            at = stack_pointer + distance - base
            if 0 <= at <= len(stack) - 8:
                caller[register] = int.from_bytes(stack[at : at + 8], "little")
            elif at < 0 and register in registers and register != RETURN_ADDRESS:
                caller[register] = registers[register]  # it has been popped already
    caller[STACK_POINTER] = stack_pointer
    return caller
