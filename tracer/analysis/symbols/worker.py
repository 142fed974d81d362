"""Reads ELF files in a process of its own, whose memory and time are limited.

A recording can name any file, and no check of a header rules out every way in which a crafted
one makes a parser loop or allocate. So the parser runs in a child. The two sides exchange one
line of JSON each way for a question. A child that runs out of memory or time is killed, and the
next question starts another.
"""

import contextlib
import json
import os
import resource
import select
import subprocess
import sys
import threading
import time
import weakref
from typing import Any

MAX_MEMORY_BYTES = 768 << 20
MAX_CPU_SECONDS = 10  # for one question
MAX_WAIT_SECONDS = 120  # for one question, which may be waiting for a disk and using no CPU
MAX_PROGRAMS = 16  # that the child keeps parsed

_START = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.serve(sys.argv[1])"


class GaveUp(Exception):
    """The file took more time or memory to read than it may."""


class Worker:
    """The parent's side. The child starts at the first question, and ends with this object."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._stop_child: Any = None
        self._parent_pid = 0

    def ask(self, path: str, version: object, offset: int | None) -> Any:
        """Return the `Names` at an offset as a list, or without an offset the file's build id.

        `version` changes whenever the file does. Raises ValueError for a file that cannot be
        read, and GaveUp.
        """
        with self._lock:
            try:
                reply = self._exchange(json.dumps([path, version, offset]).encode() + b"\n")
            except BaseException:
                if self._child:
                    self._stop_child()
                self._child = None
                raise
        if "error" in reply:
            raise ValueError(reply["error"])
        return reply["answer"]

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(MAX_CPU_SECONDS), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )
        except OSError as error:
            raise ValueError(f"no process to read it could start ({error.strerror})") from error
        self._parent_pid = os.getpid()
        self._stop_child = weakref.finalize(self, _stop, child, self._parent_pid)
        return child

    def _exchange(self, question: bytes) -> dict[str, Any]:
        if self._child is None or self._parent_pid != os.getpid():
            self._child = self._start()
        assert self._child.stdin and self._child.stdout
        try:
            self._child.stdin.write(question)
        except BrokenPipeError:
            raise GaveUp from None
        answers = select.poll()
        answers.register(self._child.stdout, select.POLLIN)
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        line = b""
        while not line.endswith(b"\n"):
            if not answers.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise GaveUp
            piece = self._child.stdout.read(65536)
            if not piece:
                raise GaveUp
            line += piece
        reply: dict[str, Any] = json.loads(line)
        return reply


_shared: weakref.WeakValueDictionary[None, Worker] = weakref.WeakValueDictionary()


def shared_worker() -> Worker:
    """Return the one worker of this process. It lasts while anyone holds it."""
    return _shared.setdefault(None, Worker())


def _stop(child: subprocess.Popen[bytes], parent_pid: int) -> None:
    for pipe in child.stdin, child.stdout:
        if pipe:
            pipe.close()
    if os.getpid() == parent_pid:
        child.kill()
        # One that waits for a dead file system cannot be killed yet.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)


def _lower_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    if hard != resource.RLIM_INFINITY:
        value = min(value, hard)
    resource.setrlimit(kind, (value, hard))


def _memory_bytes() -> int:
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[0]) * resource.getpagesize()


def serve(cpu_seconds: str) -> None:
    """Be the child: answer questions until the parent closes the pipe, or a limit ends us."""
    from tracer.analysis.symbols.elf import Program  # pyelftools is optional, and slow to import

    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_AS, MAX_MEMORY_BYTES)
    programs: dict[str, Program] = {}
    for line in sys.stdin.buffer:
        _lower_limit(resource.RLIMIT_CPU, int(time.process_time()) + 1 + int(cpu_seconds))
        path, version, offset = json.loads(line)
        key = f"{version} {path}"
        if key not in programs and _memory_bytes() > MAX_MEMORY_BYTES // 3:
            programs.clear()  # so that this file is not blamed for the memory of others
        reply: dict[str, Any]
        try:
            program = programs.pop(key, None) or Program(path)
        except (OSError, ValueError) as error:
            reply = {"error": getattr(error, "strerror", None) or str(error)}
        else:
            programs[key] = program
            reply = {"answer": program.build_id if offset is None else program.look_up(offset)}
        if len(programs) > MAX_PROGRAMS:
            del programs[next(iter(programs))]
        print(json.dumps(reply), flush=True)
