"""`tracer.mark`, in real processes, with the real sockets and shared memory."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import uuid

import msgpack
import numpy as np
import pytest
import trio

import tracer
from support import KFD_TRACER, cli, open_fds
from tracer.marks import pairing, ring
from tracer.records import Lost, Mark, ProcessExit


async def idle(feed):
    await trio.sleep_forever()


def trace_self(block):
    """Run `block` inside an in-process trace, and return the marks and losses."""
    with tracer.sync.open_trace(sources=[idle]) as trace:
        subscription = trace.subscribe(Mark, Lost)
        block()
        trace.stop()
        return list(subscription)


def record_job(tmp_path, code, *, status=0):
    (job := tmp_path / "job.py").write_text(textwrap.dedent(code))
    path = tmp_path / "job.msgpack"
    cli("record", "-q", "-o", path, "--", sys.executable, job, status=status)
    with tracer.read(path) as recording:
        return [record for record in recording if isinstance(record, Mark | Lost | ProcessExit)]


def test_nested_marks_in_an_in_process_trace():
    def block():
        with tracer.mark("step", number=7), tracer.mark("forward"):
            pass

    inner, outer = trace_self(block)
    assert (outer.name, outer.values, outer.outcome) == ("step", {"number": 7}, "complete")
    assert (outer.pid, outer.tid) == (os.getpid(), threading.get_native_id())
    assert (inner.name, inner.values) == ("forward", {})
    assert outer.time_ns <= inner.time_ns
    assert inner.time_ns + inner.duration_ns <= outer.time_ns + outer.duration_ns


def test_a_trace_leaves_nothing_open_and_the_next_is_found_at_once():
    def block():
        with tracer.mark("step"):
            pass

    trace_self(block)
    before = open_fds()
    block()
    assert len(trace_self(block)) == 1
    assert open_fds() == before


def test_values_of_any_type_never_raise():
    class Tensor:
        def __str__(self):
            raise AssertionError("this would wait for the GPU")

    request = uuid.UUID(int=5)

    def block():
        with tracer.mark("a", n=np.int64(3), x=np.float32(0.5), t=Tensor(), id=request, name="x"):
            pass
        for values in {"v": "x" * 5000}, {"v": {1: 2}}:
            with tracer.mark("too much", **values):
                pass
        with pytest.raises(KeyError), tracer.mark("fails \udc80"):
            raise KeyError

    found = trace_self(block)
    first, last = (record for record in found if isinstance(record, Mark))
    assert first.values == {"n": 3, "x": 0.5, "t": "<Tensor>", "id": str(request), "name": "x"}
    assert (last.name, last.outcome) == ("fails \\udc80", "complete")
    assert sum(record.count for record in found if isinstance(record, Lost)) == 2


def test_every_process_and_thread_of_a_job(tmp_path):
    code = """
        import multiprocessing, os, subprocess, sys, threading
        import tracer

        def work(name):
            with tracer.mark(name):
                pass

        ONE = "import tracer, sys\\nwith tracer.mark(sys.argv[1]): pass"
        if __name__ == "__main__":
            with tracer.mark("parent"):
                for method in "fork", "spawn":
                    child = multiprocessing.get_context(method).Process(target=work, args=[method])
                    child.start()
                    child.join()
                pid = os.fork()
            if pid == 0:
                os._exit(0)
            os.waitpid(pid, 0)
            thread = threading.Thread(target=work, args=["thread"])
            thread.start()
            thread.join()
            subprocess.run([sys.executable, "-c", ONE, "no environment"], env={})
            # The shell exits first, and the pipe closes when its orphan has finished.
            script = '(while kill -0 $$; do sleep 0.01; done; exec "$@") 2>/dev/null &'
            words = ["sh", "-c", script, "sh", sys.executable, "-c", ONE, "orphan"]
            shell = subprocess.Popen(words, stdout=subprocess.PIPE)
            shell.wait()
            shell.stdout.read()
    """
    marks = [record for record in record_job(tmp_path, code) if not isinstance(record, ProcessExit)]
    names = ["fork", "no environment", "orphan", "parent", "spawn", "thread"]
    assert sorted(mark.name for mark in marks) == names
    assert len({mark.pid for mark in marks}) == 5
    assert len({mark.tid for mark in marks}) == 6


def test_the_step_in_which_a_job_was_killed_is_recorded(tmp_path):
    code = """
        import os, tracer
        for number in range(3):
            with tracer.mark("step", number=number):
                if number == 2:
                    os.kill(os.getpid(), 9)
    """
    *marks, last = record_job(tmp_path, code, status=137)
    outcomes = [(mark.values["number"], mark.outcome) for mark in marks]
    assert outcomes == [(0, "complete"), (1, "complete"), (2, "exited")]
    assert isinstance(last, ProcessExit)


def test_a_stopped_tracer_holds_up_nothing_and_the_loss_is_counted(tmp_path):
    code = f"""
        import os, tracer
        with tracer.mark("all"):
            os.kill(os.getppid(), {signal.SIGSTOP})
            for number in range(3000):
                with tracer.mark("step", text="x" * 2000):
                    pass
        os.kill(os.getppid(), {signal.SIGCONT})
    """
    found = record_job(tmp_path, code)
    marks = [record for record in found if isinstance(record, Mark)]
    lost = sum(record.count for record in found if isinstance(record, Lost))
    assert 0 < lost < 2000
    assert len(marks) + lost == 3001
    assert {mark.outcome for mark in marks} == {"complete"}


def test_a_running_process_finds_a_tracer_that_attaches_later():
    code = """
        import sys, time, tracer
        while True:
            with tracer.mark("step"):
                print(flush=True)
                time.sleep(0.05)
    """
    words = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        words = [KFD_TRACER, "tail", "--json", "--kind", "mark", "--pid", str(job.pid)]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as tail:
            try:
                assert any(b'"step"' in line for line in tail.stdout)
            finally:
                job.kill()


def test_marking_imports_no_trio():
    code = "import sys, tracer\nwith tracer.mark('step'): pass\nprint(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tracer.marks.job" in imported
    assert {"trio", "numpy", "attr"}.isdisjoint(imported)


@pytest.fixture
def both_sides():
    fd = ring.create()
    writer, pairer = ring.Writer(fd), pairing.MarkPairer(42, ring.Reader(fd))
    os.close(fd)
    yield writer, pairer
    writer.close()


def test_entries_wrap_around_the_ring(both_sides):
    writer, pairer = both_sides
    for number in range(2500):
        name = f"{number:04000}"
        assert writer.begin(number, number, 1, msgpack.packb((name, {})))
        writer.end(number + 5, number)
        (mark,) = pairer.read()
        assert (mark.name, mark.time_ns, mark.duration_ns) == (name, number, 5)
    assert writer.counters[ring.WRITTEN] > 2 * ring.CAPACITY
    assert pairer.finish(exited=True) == []


@pytest.mark.parametrize("written", [3, 2**63])
def test_a_ring_that_the_job_overwrote_is_reported_as_loss(both_sides, written):
    writer, pairer = both_sides
    writer.counters[ring.WRITTEN] = written
    (lost,) = pairer.finish(exited=True)
    assert (lost.where, lost.count) == ("marks", None)


@pytest.mark.parametrize(
    "next_step", ["tracer.marks.job.look_again()", "os.fork() and os._exit(bool(os.wait()[1]))"]
)
def test_a_job_that_closes_our_descriptors_keeps_its_own(tmp_path, next_step):
    code = f"""
        import os, tracer, tracer.marks.job
        with tracer.mark("step"):
            pass
        os.closerange(3, 256)
        files = [os.open(os.devnull, os.O_WRONLY) for _ in range(8)]
        {next_step}
        with tracer.mark("step"):
            pass
        assert all(os.write(fd, b"x") for fd in files)
        """
    assert record_job(tmp_path, code)[-1].exit_status == 0
