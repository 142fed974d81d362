"""`sources.Host` on this machine's own /proc."""

import errno
import mmap
import os
import shutil
import subprocess
import sys
import threading
from itertools import pairwise

import pytest
import trio
import trio.testing

import tracer
from support import need_program, need_root, open_fds
from support.host import Seen, puppet, watching, write_counters
from tracer import records, sources
from tracer.clock import now_ns
from tracer.errors import UnavailableError
from tracer.host import process_table, processes, procfs, sampler, strays, watched
from tracer.host.pace import Budget


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tracer host")]


async def test_a_command_that_exits_at_once_is_described_without_its_secrets():
    wanted = {"HSA_XNACK": "1", "HIP_VISIBLE_DEVICES": "0,1", "ROCR_X": "", "GPU_Y": "é"}
    private = {"AWS_SECRET": "s3cret", "GPU_CLOUD_TOKEN": "s3cret", "MY_HSA_X": "s3cret"}
    job = {"SLURM_JOB_ID": "812", "SLURM_PROCID": "0", "RANK": "3"}
    async with watching(command=["true"], env=wanted | private | job) as seen:
        await seen.trace.wait()
    for process in seen.of(records.Process):
        assert (process.pid, process.name) == (seen.header.pid, "true")
        assert (process.job, process.rank, process.environment) == ("812", 3, wanted)
        assert process.namespace_pid == process.pid and process.cgroup.startswith("/")
    assert seen.of(records.Process) and "s3cret" not in repr(seen.records)
    assert [exit_.exit_status for exit_ in seen.of(records.ProcessExit)] == [0]
    settings = seen.of(records.HostSettings)[0].settings
    assert settings["vm.swappiness"] == procfs.read_text("/proc/sys/vm/swappiness")
    assert seen.header.settings["context"]["vmstat"] is True


async def test_a_mapping_made_just_before_an_event_is_recorded_once(tmp_path):
    path = tmp_path / os.fsdecode(b"we ights\n\xff.bin")
    path.write_bytes(bytes(3 * mmap.PAGESIZE))
    with puppet() as job:
        async with watching(pid=job.pid) as seen:
            await seen.wait_for(records.Mapping, path="[stack]")
            job.do(f"f = open({os.fsencode(path)!r}, 'r+b')")
            job.do("m = mmap.mmap(f.fileno(), 0, offset=mmap.PAGESIZE)")
            address = int(job.do("answer = ctypes.addressof(ctypes.c_char.from_buffer(m))"))
            seen.saw(job.pid)
            await seen.wait_for(records.Mapping, address=address)
            seen.saw(job.pid)
    (mapping,) = seen.of(records.Mapping, address=address)
    assert (mapping.size_bytes, mapping.offset_bytes) == (2 * mmap.PAGESIZE, mmap.PAGESIZE)
    assert (mapping.permissions, mapping.path) == ("rw-s", f"{tmp_path}/we ights\\012\\xff.bin")


async def test_a_new_name_is_recorded_and_cannot_confuse_the_reading_of_stat():
    with puppet(env={"HSA_A": "1"}) as job:
        async with watching(pid=job.pid) as seen:
            first = await seen.wait_for(records.Process, environment={"HSA_A": "1"})
            job.do(r"open('/proc/self/comm', 'wb').write(b') Z 1\n\x1b[2J\xff')")
            seen.saw(job.pid)
            renamed = await seen.wait_for(records.Process, name=") Z 1\n\x1b[2J\\xff")
    assert renamed.start_ns == first.start_ns and not seen.of(records.ProcessExit)


async def test_a_thread_id_leads_to_its_process(kfd_proc):
    with puppet() as job:
        job.do("t = threading.Thread(target=threading.Event().wait, daemon=True); t.start()")
        tid = int(job.do("answer = t.native_id"))
        async with watching(all_processes=True) as seen:
            seen.saw(tid)
            assert (await seen.wait_for(records.TaskName, tid=tid)).pid == job.pid
            await seen.wait_for(records.Process, pid=job.pid)


async def test_a_gpu_process_is_found_counted_and_seen_to_exit(kfd_proc):
    with puppet() as job, puppet() as bystander:
        async with watching(all_processes=True) as seen:
            write_counters(kfd_proc, job.pid, 7, evicted_ms=40, faults=2, page_in=512, vram=4096)
            await seen.wait_for(records.ProcessCounters, faults=2, vram_bytes=4096)
            write_counters(kfd_proc, job.pid, 7, page_out=9)
            seen.saw(job.pid)
            last = await seen.wait_for(records.ProcessCounters, pages_out=9)
            job.end()
            shutil.rmtree(kfd_proc / str(job.pid))
            await seen.wait_for(records.ProcessExit, pid=job.pid)
            seen.saw(job.pid)  # a line that the driver wrote late
    assert (last.pid, last.gpu_id, last.evicted_ms, last.pages_in) == (job.pid, 7, 40, 512)
    about = [record for record in seen.records if getattr(record, "pid", None) == job.pid]
    assert seen.of(records.ProcessExit) == about[-1:]
    assert seen.of(records.Process, pid=job.pid) and not seen.of(records.Process, pid=bystander.pid)


async def test_a_worker_with_no_event_is_found_when_the_budget_is_spent(kfd_proc, monkeypatch):
    monkeypatch.setattr(sampler, "Budget", lambda share, burst: Budget(share=1e-9, burst=0))
    with puppet() as job:
        job.do("import subprocess; cat = subprocess.Popen('cat', stdin=subprocess.PIPE)")
        worker = int(job.do("answer = cat.pid"))
        async with watching(pid=job.pid) as seen:
            await seen.wait_for(records.Process, pid=job.pid)
            await trio.sleep(0.5)  # for the sampler to fall asleep
            write_counters(kfd_proc, worker, 7)
            found = await seen.wait_for(records.Process, pid=worker)
    assert found.name == "cat"


async def test_a_target_brings_its_children_and_no_stranger(kfd_proc):
    with puppet() as job, puppet() as stranger:
        job.do("import subprocess; cat = subprocess.Popen('cat', stdin=subprocess.PIPE)")
        child = int(job.do("answer = cat.pid"))
        for pid in child, stranger.pid:
            write_counters(kfd_proc, pid, 7)
        async with watching(pid=job.pid) as seen:
            await seen.wait_for(records.ProcessCounters, pid=child)
    assert {process.pid for process in seen.of(records.Process)} == {job.pid, child}


async def test_a_process_that_is_gone_before_anyone_looks_has_exited(kfd_proc):
    with puppet() as reaped, subprocess.Popen(["true"]) as zombie:
        reaped.end()
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        async with watching(all_processes=True) as seen:
            for _ in range(2):
                seen.saw(reaped.pid, zombie.pid, 0)
                await seen.wait_for(records.ProcessExit, pid=zombie.pid)
    assert sorted(e.pid for e in seen.of(records.ProcessExit)) == sorted([reaped.pid, zombie.pid])
    assert [process.name for process in seen.of(records.Process)] == ["true"]


async def test_a_child_whose_folder_outlives_it_has_exited(kfd_proc):
    with puppet() as job, puppet() as gone:
        gone.end()
        (kfd_proc / str(gone.pid)).mkdir()
        async with watching(pid=job.pid) as seen:
            seen.saw(gone.pid)
    assert [e.pid for e in seen.of(records.ProcessExit)] == [gone.pid]


async def test_a_process_that_goes_while_it_is_looked_up_has_exited(kfd_proc, monkeypatch):
    with puppet() as job:
        process_of = processes.process_of
        monkeypatch.setattr(processes, "process_of", lambda tid: (process_of(tid), job.end())[0])
        async with watching(all_processes=True) as seen:
            seen.saw(job.pid)
    assert [e.pid for e in seen.of(records.ProcessExit)] == [job.pid]


async def test_activity_covers_the_whole_trace_without_gaps():
    async with watching(interval=0.01) as seen:
        await seen.wait_for(records.HostSettings)
        await trio.sleep(0.1)
        end_ns = tracer.clock.now_ns()
    found = seen.of(records.HostActivity)
    assert found[-1].time_ns >= end_ns
    assert found[0].time_ns - found[0].interval_ns <= seen.of(records.HostSettings)[0].time_ns
    assert all(b.time_ns - b.interval_ns == a.time_ns for a, b in pairwise(found))


async def test_a_locked_address_space_holds_up_nothing(kfd_proc, monkeypatch):
    unlocked = threading.Event()
    monkeypatch.setattr(processes, "read_environment", lambda pid: unlocked.wait() and None)
    monkeypatch.setattr("tracer.sources.host.BLOCKED_SECONDS", 0.05)
    with puppet() as job:
        async with watching(pid=job.pid, interval=0.05) as seen:
            process = await seen.wait_for(records.Process)
            write_counters(kfd_proc, job.pid, 7, evicted_ms=5)
            await seen.wait_for(records.ProcessCounters, evicted_ms=5)
        count = len(seen.records)
        unlocked.set()
        for thread in our_threads():
            await trio.to_thread.run_sync(thread.join)
    assert process.name.startswith("python") and process.environment is None
    assert f"process {job.pid} stayed locked" in seen.of(records.Notice)[0].text
    assert len(seen.records) == count


async def test_limits_are_announced(kfd_proc, monkeypatch):
    monkeypatch.setattr(process_table, "MAX_PROCESSES", 1)
    monkeypatch.setattr(watched, "MAX_MAPPINGS", 5)
    with puppet() as one, puppet() as two:
        async with watching(all_processes=True) as seen:
            seen.saw(one.pid, two.pid)
            await seen.wait_for(records.Notice, topic="processes")
            await seen.wait_for(records.Notice, topic="mappings")
    assert len(seen.of(records.Process)) == 1 and len(seen.of(records.Mapping)) == 5


async def test_running_out_of_descriptors_invents_no_exit(kfd_proc, monkeypatch):
    refused = []

    def refuse(*arguments):
        refused.append(arguments)
        raise OSError(errno.EMFILE, "Too many open files")

    with puppet() as job:
        write_counters(kfd_proc, job.pid, 7, faults=1)
        async with watching(all_processes=True, interval=0.01) as seen:
            await seen.wait_for(records.Process)
            await seen.wait_for(records.ProcessCounters)
            with monkeypatch.context() as patch:
                patch.setattr(os, "open", refuse)
                patch.setattr(os, "listdir", refuse)
                while len(refused) < 100:
                    seen.saw(job.pid)
                    await trio.sleep(0.01)
            write_counters(kfd_proc, job.pid, 7, faults=2)
            await seen.wait_for(records.ProcessCounters, faults=2)
    assert [reading.faults for reading in seen.of(records.ProcessCounters)] == [1, 2]
    assert len(seen.of(records.Process)) == 1 and not seen.of(records.ProcessExit)


async def test_no_room_for_a_thread_is_one_clear_error(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    before = open_fds()
    with pytest.raises(UnavailableError, match="ulimit -u"):
        async with watching() as seen:
            await seen.trace.wait()
    assert open_fds() == before


class CancelAtStep(trio.abc.Instrument):
    def __init__(self, steps, scope):
        self.steps, self.scope = steps, scope

    def before_task_step(self, task):
        self.steps -= 1
        if not self.steps:
            self.scope.cancel()


@pytest.mark.parametrize("target", [{}, {"command": [sys.executable, "-ISc", ""]}])
async def test_cancellation_at_every_step_leaks_nothing(target):
    before = open_fds()
    for steps in range(1, 1000):
        seen = Seen()
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAtStep(steps, scope))
            async with tracer.open_trace(sources=[sources.Host()], sinks=[seen.sink], **target):
                await seen.wait_for(records.HostSettings)
        trio.lowlevel.remove_instrument(instrument)
        assert (open_fds(), our_threads()) == (before, [])
        if not scope.cancel_called:
            break
    assert 10 < steps < 999


@pytest.mark.parametrize("interval", [0, -1, float("nan"), float("inf")])
def test_a_senseless_interval_is_refused(interval):
    with pytest.raises(ValueError, match="interval"):
        sources.Host(interval=interval)


async def test_an_event_with_a_containers_own_pid_finds_its_process(kfd_proc):
    """Linux 7.2 and later write such events. Two containers that both have the pid give no name."""
    need_root()
    contain = [need_program("unshare"), "--pid", "--fork"]
    outer = "answer = open('/proc/self/stat').read().split()[0]"
    with puppet(*contain) as one, puppet(*contain) as two:
        pids = [int(job.do(outer)) for job in (one, two)]
        for pid in pids:
            write_counters(kfd_proc, pid, 7, faults=pid)
        async with watching(all_processes=True, interval=0.05) as seen:
            for pid in pids:
                await seen.wait_for(records.Process, pid=pid, namespace_pid=1)
            seen.saw(1)
            write_counters(kfd_proc, pids[0], 7, evicted_ms=1)
            await seen.wait_for(records.ProcessCounters, pid=pids[0], evicted_ms=1)
            two.end()
            shutil.rmtree(kfd_proc / str(pids[1]))
            await seen.wait_for(records.ProcessExit, pid=pids[1])
            assert not seen.of(records.Process, pid=1)
            seen.saw(1)
            await seen.wait_for(records.ProcessCounters, pid=1, faults=pids[0])
            await seen.wait_for(records.Mapping, pid=1)
    assert seen.of(records.Process, pid=1)[0].name.startswith("python")


async def test_an_exit_has_its_own_time_and_not_that_of_the_next_reading(kfd_proc, monkeypatch):
    monkeypatch.setattr(sampler, "BUSY_GAP", 3600)
    with puppet() as job:
        write_counters(kfd_proc, job.pid, 7)
        async with watching(all_processes=True, interval=3600) as seen:
            await seen.wait_for(records.Process, pid=job.pid)
            job.end()
            await trio.testing.wait_all_tasks_blocked(0.2)
            noticed_ns = now_ns()
    (exit_,) = seen.of(records.ProcessExit, pid=job.pid)
    assert exit_.time_ns < noticed_ns


def test_a_process_that_detached_itself_may_be_the_jobs():
    with puppet() as job, puppet() as stranger:
        start = "['setsid', '-f', 'sh', '-c', 'echo $$; exec sleep 100 >&-']"
        pid = int(job.do(f"import subprocess; answer = int(subprocess.check_output({start}))"))
        try:
            if procfs.read_stat(pid).parent != 1:
                pytest.skip("another process than init adopts orphans here")
            assert strays.may_be_detached_from(pid, job.pid)
            assert not strays.may_be_detached_from(stranger.pid, job.pid)
        finally:
            os.kill(pid, 9)
