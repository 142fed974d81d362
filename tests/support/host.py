"""For tests of the context: jobs that obey, sysfs made of plain files, and a collector."""

import contextlib
import os
import subprocess
import sys

import trio

import tracer
from tracer import sources

# Runs each line that it is given, and answers with the value of `answer`.
PUPPET = """
import ctypes, mmap, os, sys, threading
print(flush=True)
for line in sys.stdin:
    answer = ""
    exec(line)
    print(answer, flush=True)
"""


class Puppet:
    def __init__(self, process):
        self.process, self.pid = process, process.pid
        process.stdout.readline()

    def do(self, code):
        print(code, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def end(self):
        self.process.stdin.close()
        self.process.wait()


@contextlib.contextmanager
def puppet(*prefix, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*prefix, sys.executable, "-ISc", PUPPET], **pipes, **options) as process:
        yield Puppet(process)


def write_counters(root, pid, gpu_id, **values):
    """Change a process's folder as the driver would: a reader never sees half a file."""
    names = {"evicted_ms": f"stats_{gpu_id}/evicted_ms", "vram": f"vram_{gpu_id}"}
    names |= {name: f"counters_{gpu_id}/{name}" for name in ("faults", "page_in", "page_out")}
    for name, path in names.items():
        path = root / str(pid) / path
        if name in values or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (root / "new").write_text(f"{values.get(name, 0)}\n")
            os.replace(root / "new", path)


def compiled(script, cache):
    """A command for Python, with bytecode ready for a script's imports: a guest compiles slowly."""
    python = ["env", f"PYTHONPYCACHEPREFIX={cache}", sys.executable]
    code = f"import runpy; runpy.run_path({str(script)!r})"
    subprocess.run(
        [*python, "-c", code], check=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    )
    return python


class Seen:
    """A sink that keeps every record, and a source that keeps the feed."""

    def __init__(self):
        self.records = []
        self.feed = self.header = None
        self._arrival = trio.Event()

    async def source(self, feed):
        self.feed = feed

    async def sink(self, batches):
        async for batch in batches:
            self.header = batch.header
            self.records += batch
            self._arrival.set()
            self._arrival = trio.Event()

    def saw(self, *pids):
        self.feed.peers.host.saw(pids)

    def of(self, kind, **fields):
        return [
            record
            for record in self.records
            if isinstance(record, kind)
            if all(getattr(record, name) == value for name, value in fields.items())
        ]

    async def wait_for(self, kind, **fields):
        with trio.fail_after(60):
            while not (found := self.of(kind, **fields)):
                await self._arrival.wait()
        return found[-1]


@contextlib.asynccontextmanager
async def watching(interval=None, **target):
    seen = Seen()
    chosen = [sources.Host(interval=interval), seen.source]
    async with tracer.open_trace(sources=chosen, sinks=[seen.sink], **target) as seen.trace:
        yield seen
