"""Real servers on loopback, and constructed traces, for the always-on and fleet tests."""

import contextlib
import gc
import operator
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.request

import trio

import tracer
from support import KFD_TRACER, need_program, open_fds
from support.recordings import GPU0
from tracer import records

HOSTILE = 'a"b\\c\n\x1b[2J{x="1"} *.>\r\u202e<b>\udcff'
TIMEOUT = 90


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    """Return the condition's first true value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


async def until(condition):
    with trio.fail_after(TIMEOUT):
        while not (value := condition()):
            await trio.sleep(0.01)
    return value


def get(port, path="/metrics"):
    """The page, or None while nothing answers there."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=TIMEOUT) as page:
            return page.read().decode()
    except urllib.error.HTTPError as error:
        error.close()
    except OSError:
        pass
    return None


@contextlib.contextmanager
def running(*command, **options):
    """A process, which is killed on leaving if it still runs."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def running_cli(*arguments, **options):
    return running(KFD_TRACER, *arguments, **{"stderr": subprocess.PIPE, "text": True} | options)


class NatsServer:
    """Debian's nats-server with JetStream. Its port and its store last over a restart."""

    def __init__(self, folder, settings="", jetstream=True):
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.store = folder / f"store-{self.port}"
        self._log = folder / f"nats-{self.port}.log"
        self._settings = folder / f"nats-{self.port}.conf"
        self._settings.write_text(
            f'listen: "127.0.0.1:{self.port}"\nlog_file: "{self._log}"\n{settings}\n'
            + (f'jetstream {{ store_dir: "{self.store}" }}\n' if jetstream else "")
        )
        self.process = None

    def start(self):
        self._log.write_text("")
        self.process = subprocess.Popen([need_program("nats-server"), "-c", self._settings])
        wait_until(lambda: "is ready" in self._log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self._log.read_text()
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def faults(start, count, pid=7):
    """Records that can be told apart, and that compress badly."""
    return [
        records.FaultStart(
            time_ns=1000 * n,
            pid=pid,
            gpu_id=GPU0,
            address=hash((n, n, n)) % 2**63,
            access="read",
        )
        for n in range(start, start + count)
    ]


def stall(start_ns, end_ns, pid=7, gpu_id=GPU0):
    return [
        records.QueueEvict(time_ns=start_ns, pid=pid, gpu_id=gpu_id, trigger="svm"),
        records.QueueRestore(time_ns=end_ns, pid=pid, gpu_id=gpu_id),
    ]


def reset(time_ns=1):
    return records.ResetStart(time_ns=time_ns, gpu_id=GPU0, sequence=1, cause="job hang")


def reported_lost(found):
    return sum(record.count for record in found if isinstance(record, records.Lost))


class Tap:
    """A source that the test drives through `feed`. With `relays`, batches bring their headers."""

    def __init__(self, relays=False, **description):
        self.relays, self._description = relays, description

    async def __call__(self, feed, *, task_status):
        self.feed = feed
        feed.describe(**self._description)
        task_status.started()
        await trio.sleep_forever()


@contextlib.asynccontextmanager
async def feeding(*sinks, shutdown_timeout=TIMEOUT, **options):
    """A running trace into these sinks. It gives the feed."""
    tap = Tap(**options)
    async with tracer.open_trace(sources=[tap], sinks=sinks, shutdown_timeout=shutdown_timeout):
        await tap.feed.wait_running()
        yield tap.feed


class Collector:
    """A sink that keeps its batches."""

    spans = False

    def __init__(self):
        self.batches = []

    async def __call__(self, batches):
        async for batch in batches:
            self.batches.append(batch)

    def records(self, *kinds):
        return [record for batch in self.batches for record in batch.records(*kinds)]

    def ends(self):
        return [batch.end for batch in self.batches if batch.end]


async def check_cancellation_leaks_nothing(run, steps):
    """Cancel `run()` after each of these numbers of turns, with every task's counted."""

    class Canceller(trio.abc.Instrument):
        def __init__(self, scope, left):
            self.scope, self.left = scope, left

        def after_task_step(self, task):
            self.left -= 1
            if not self.left:
                self.scope.cancel()

    def alive():
        # trio keeps idle workers for a while, and names a busy one after its job.
        threads = {t for t in threading.enumerate() if not t.name.startswith("Trio thread")}
        return len(open_fds()), len(threads), trio.lowlevel.current_statistics().tasks_living

    await run()
    gc.collect()  # what earlier tests left must not make room for a leak
    before, cancelled = alive(), 0
    for step in steps:
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(canceller := Canceller(scope, step))
            await run()
        trio.lowlevel.remove_instrument(canceller)
        cancelled += scope.cancel_called
        await until(lambda: all(map(operator.le, alive(), before)))
    assert cancelled > 3


def log_lines(first, count):
    """Driver lines: stalls of 1 ms, each at a time of its own."""
    return "".join(
        f"9 {n * 10**7} -7 {GPU0:x} 0\na {n * 10**7 + 10**6} -7 {GPU0:x} 0\n"
        for n in range(first, first + count)
    )


def events_in(*paths):
    with tracer.read(*paths) as recording:
        return [record for batch in recording.batches(spans=False) for record in batch]


def without_module(folder, name):
    """An environment in which a package is not installed."""
    (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    return os.environ | {"PYTHONPATH": str(folder)}
