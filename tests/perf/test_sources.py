"""`Counters` and `Samples` on the real kernel."""

import contextlib
import itertools
import os
import subprocess
import time
from pathlib import Path

import pytest
import trio

import tracer
from support import need_program, perf
from support.perf import pages_of, regions, traced
from tracer import UnavailableError
from tracer.clock import now_ns
from tracer.perf import descriptors, sampling, syscall
from tracer.records import Counter, Lost, Mapping, Notice, Sample, TaskName
from tracer.sources import Counters, Samples, samples


def totals(sink):
    return {reading.name: reading.value for reading in sink.of(Counter)}


def assert_every_page(sink, output, pages, count):
    seen = {(sample.pid, sample.tid, sample.address) for sample in sink.of(Sample)}
    assert len(regions(output)) == count
    for pid, tid, address in regions(output):
        assert {(pid, tid, page) for page in pages_of(address, pages)} <= seen
    assert not sink.of(Lost)


def letting_go(job, said):
    async def during():
        said.append((await trio.to_thread.run_sync(job.communicate))[0])

    return during


@pytest.mark.parametrize("shape", [["20000"], ["5000", "threads=2", "forks=2"]])
async def test_counts_agree_with_perf_stat(workload, shape):
    command = [need_program("perf"), "stat", "-x,", "-e", "page-faults", workload, *shape]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    ours = totals(await traced(Counters("page-faults"), command=[workload, *shape]))["page-faults"]
    assert ours >= 20_000
    assert ours == pytest.approx(int(said.split(",")[0]), rel=0.01)


async def test_counters_are_read_at_the_interval_and_at_the_end(workload):
    sink, said = perf.Collector(), []
    with perf.waiting(workload, 3000) as job:
        source = Counters(["page-faults"], interval=0.01)
        async with tracer.open_trace(sources=[source], sinks=[sink], pid=job.pid) as trace:
            while len(sink.of(Counter)) < 3:
                await trio.sleep(0.01)
            await letting_go(job, said)()
            await trace.wait()
    readings = sink.of(Counter)
    assert readings[0].value < 20  # a sleeping process has a count, and not None
    assert 3000 <= readings[-1].value == sum(reading.delta for reading in readings) < 3100
    assert all(a.time_ns < b.time_ns for a, b in itertools.pairwise(readings))


async def test_the_defaults_leave_out_the_launcher(workload):
    perf.need_privilege()
    sink = await traced(Counters(), command=[workload, "1"])
    assert list(totals(sink)) == ["task-clock", "page-faults", "context-switches"]
    assert 1 < totals(sink)["page-faults"] < 200
    assert sink.header.settings["counters"]["page-faults"]["user_only"] is False
    assert not sink.of(Notice)


async def test_a_refused_event_is_an_error_before_the_command_starts(workload, tmp_path):
    for source in Counters, Samples:
        with pytest.raises(UnavailableError, match="software/config=99/"):
            await traced(source("faults,software/config=99/"), command=["touch", tmp_path / "ran"])
    assert not (tmp_path / "ran").exists()


async def test_multiplexing_and_a_lost_pin_are_told(kernel):
    links = [f"amdgpu_1/xgmi_link{k}_data_outbound/" for k in range(6)]

    async def during():
        kernel.run(3000, 600)
        kernel.slots = 0
        kernel.run(0, 0)

    sink = await traced(Counters([*links, "amd_iommu_0/csource=1/D"]), during=during)
    assert list(totals(sink).values()) == [400] * 6 + [None]
    assert [notice.topic for notice in sink.of(Notice)] == ["perf", "perf_multiplexing"]


async def test_every_touched_page_is_sampled_in_threads_and_children(workload, capfd):
    command = [workload, "2000", "threads=2", "forks=2"]
    before = now_ns()
    sink = await traced(Samples("page-faults/1"), Counters("page-faults"), command=command)
    assert_every_page(sink, output := capfd.readouterr().out, 2000, 4)
    found = sink.of(Sample)
    assert len(found) == totals(sink)["page-faults"]
    assert all(before < sample.time_ns < now_ns() for sample in found)
    assert {sample.cpu for sample in found} <= os.sched_getaffinity(0)
    assert {(s.event, s.callchain, s.fields) for s in found} == {("page-faults", None, None)}
    names = {task.tid: task for task in sorted(sink.of(TaskName), key=lambda task: task.time_ns)}
    for pid, tid, address in regions(output):
        assert names[tid].name == ("workload" if pid == tid else "w\x1b[2J\n\\xff")
        assert names[tid].parent_pid == (sink.header.pid if pid == tid else None)
        assert any(
            m.pid == pid and 0 <= address - m.address < m.size_bytes for m in sink.of(Mapping)
        )


async def test_attaching_reaches_every_thread_and_outlives_the_first(workload):
    said = []
    with perf.waiting(workload, 2000, "threads=5") as job:
        sink = await traced(Samples("page-faults"), pid=job.pid, during=letting_go(job, said))
    assert_every_page(sink, said[0], 2000, 5)
    assert sum(task.cause == "existing" for task in sink.of(TaskName)) == 6
    assert workload in {mapping.path for mapping in sink.of(Mapping)}


async def test_the_whole_machine(workload):
    perf.need_privilege()
    said = []
    with perf.waiting(workload, 1000) as job:
        source = Samples("page-faults", ring_bytes=16 << 20)
        sink = await traced(source, all_processes=True, during=letting_go(job, said))
    ((pid, _, address),) = regions(said[0])
    assert set(pages_of(address, 1000)) <= {s.address for s in sink.of(Sample) if s.pid == pid}
    assert (pid, workload) in {(mapping.pid, mapping.path) for mapping in sink.of(Mapping)}


async def test_periods_frequencies_and_groups(workload):
    source = Samples("{page-faults/10,cpu-clock}")
    sink = await traced(source, command=[workload, "5000", "spin=100"])
    found = sink.of(Sample)
    assert 490 <= sum(sample.event == "page-faults" for sample in found) <= 520
    assert [sample.address for sample in found if sample.event == "cpu-clock"][:20] == [None] * 20
    assert sink.header.settings["samples"]["cpu-clock"]["frequency_hz"] == 1000


async def test_a_tracepoints_fields_on_the_drivers_clock(workload):
    perf.need_tracefs()
    before = now_ns()
    source = Samples("sched:sched_process_fork,sched:sched_process_exec", callchain=True)
    sink = await traced(source, command=["sh", "-c", f"{workload} 1; true"])
    (fork,) = (sample for sample in sink.of(Sample) if sample.event.endswith("fork"))
    last = max(sink.of(Sample), key=lambda sample: sample.time_ns)
    assert (fork.fields["parent_comm"], fork.fields["parent_pid"]) == ("sh", sink.header.pid)
    assert (last.fields["filename"], last.pid) == (workload, fork.fields["child_pid"])
    assert before < fork.time_ns < last.time_ns < now_ns()
    assert fork.callchain[0] > 2**63 > fork.callchain[-1]


@pytest.mark.parametrize("rounds", [1, 2], ids=["at the end", "in the middle too"])
async def test_samples_and_reported_loss_add_up_to_the_count(workload, rounds):
    async def during():
        # These calls block trio, so nothing is drained while the workload runs.
        for _ in range(rounds - 1):
            job.stdin.write("\n")
            job.stdin.flush()
            while not job.stdout.readline().startswith("cpu"):
                pass
            await trio.sleep(3 * samples.DRAIN_INTERVAL)
        job.communicate()

    with perf.waiting("sh", "-c", "echo ready" + f"; read a; {workload} 3000" * rounds) as job:
        while ") S " not in Path(f"/proc/{job.pid}/stat").read_text():
            pass
        sources = Samples("page-faults/1", ring_bytes=perf.PAGE), Counters("page-faults")
        sink = await traced(*sources, pid=job.pid, during=during)
    losses = [gap.count for gap in sink.of(Lost) if gap.kinds == ("sample",)]
    assert len(losses) >= rounds
    assert len(sink.of(Sample)) + sum(losses) == totals(sink)["page-faults"]
    assert any("overflowed" in notice.text for notice in sink.of(Notice))


async def test_a_kernel_that_cannot_count_the_last_loss_says_possibly_some(workload, monkeypatch):
    monkeypatch.setattr(syscall, "READ_LOST", 1 << 40)  # refused, as the real bit is before 6.0

    async def during():
        job.communicate()

    with perf.waiting(workload, 3000) as job:
        sink = await traced(Samples("faults", ring_bytes=perf.PAGE), pid=job.pid, during=during)
    assert {gap.count for gap in sink.of(Lost) if gap.kinds == ("sample",)} == {None}


@pytest.mark.parametrize("pages", [3, 3000], ids=["too few to wake", "full before the wait"])
async def test_samples_arrive_without_a_wakeup(workload, pages):
    with perf.waiting("sh", "-c", f"echo ready; read a; {workload} {pages}; read a") as job:
        source = Samples("page-faults", ring_bytes=64 << 10)
        async with tracer.open_trace(sources=[source], pid=job.pid) as trace:
            async with trace.subscribe(Sample) as found:
                job.stdin.write("\n")
                job.stdin.flush()
                ((pid, _, address),) = regions(job.stdout.readline())
                job.stdout.readline()
                with trio.fail_after(60):
                    async for sample in found:
                        if (sample.pid, sample.address) == (pid, address):
                            break
            assert job.poll() is None


def test_a_thread_that_has_exited_does_not_keep_waking_us(workload):
    with perf.waiting(workload, 1, "threads=2") as job:
        groups = Samples("page-faults")._groups
        scope = descriptors.Scope(job.pid)
        rings = sampling.Sampling(groups, scope, callchain=False, ring_bytes=None)
        job.communicate()
    with contextlib.closing(rings):
        while not rings.wakeups.poll(1):
            pass
        deadline = time.monotonic() + 60
        while rings.wakeups.poll(0):
            rings.drain()
            assert time.monotonic() < deadline


async def test_threads_that_start_during_every_attach_are_told(monkeypatch):
    perf.need_perf_events()
    unused = itertools.count(1 << 23)  # above any pid_max, so each has exited when it is opened
    monkeypatch.setattr(descriptors, "_threads", lambda pid: {pid, next(unused)})
    sink = await traced(Counters("page-faults"), during=trio.lowlevel.checkpoint)
    assert descriptors.MISSED_THREADS in [notice.text for notice in sink.of(Notice)]


class CancelAt(trio.abc.Instrument):
    def __init__(self, steps, scope):
        self.steps, self.scope = steps, scope

    def before_task_step(self, task):
        self.steps -= 1
        if self.steps == -1:
            self.scope.cancel()


@pytest.mark.parametrize("launched", [False, True])
def test_cancellation_at_every_step_leaks_nothing(workload, launched):
    async def cancelled_at(steps):
        sources = [Counters(), Samples("page-faults,cpu-clock", ring_bytes=perf.PAGE)]
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAt(steps, scope))
            command = [workload, "1"] if launched else None
            await traced(*sources, command=command, during=trio.lowlevel.checkpoint)
        return instrument.steps < 0

    before = perf.perf_holdings()
    for steps in itertools.count():
        was_reached = trio.run(cancelled_at, steps)
        assert perf.perf_holdings() == before
        if not was_reached:
            break
    assert steps > 10


@pytest.mark.parametrize(
    "make",
    [
        lambda: Counters("cs", interval=0),
        lambda: Counters("cs", interval=float("nan")),
        lambda: Samples("cs", ring_bytes=3 * perf.PAGE),
        lambda: Samples("cs", ring_bytes=512),
    ],
)
def test_wrong_options(make):
    with pytest.raises(ValueError, match="must be"):
        make()
