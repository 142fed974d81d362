"""The installed command on the stand-in for /dev/kfd, which can be made to fail."""

import contextlib
import errno
import json
import os
import resource
import subprocess
import sys

import pytest

import tracer
from support import KFD_TRACER, cli, need, perf, standin
from support.standin import wait_until
from tracer import records as r
from tracer.host.privileges import sees_all_events
from tracer.kfd import native


@contextlib.contextmanager
def tracing(driver, *arguments, fds_per_gpu=8, **options):
    """A command that traces `cat`. Gives it and the job's pid; on leaving, waits for it."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [KFD_TRACER, *map(str, arguments), "--", "sh", "-c", "echo $$; exec cat"]
    with subprocess.Popen(command, env=driver.env, text=True, **pipes | options) as process:
        pid = int(process.stdout.readline())
        driver.wait_for_reader(fds_per_gpu)
        yield process, pid
        process.stdin.close()
        process.errors = process.stderr.read()
    assert process.returncode == 0, process.errors


def read(path, *kinds):
    with tracer.read(path) as recording:
        return list(recording.records(*kinds))


def test_tail_shows_an_eviction_before_it_ends(driver):
    first, second = (f"{gpu_id:x}" for gpu_id in driver.gpu_ids)
    with tracing(driver, "tail") as (tail, pid):
        driver.emit(f"9 1000 -{pid} {first} 1")
        line = next(line for line in tail.stderr if "kfd-tracer:" not in line)
        assert line.split()[1:3] == ["queue_evict", "gfx90a#40001"]
        driver.emit(f"9 2000 -{pid} {second} 1", gpu=1)
        driver.emit(f"a 3000001000 -{pid} {first} 0")
        driver.emit(f"a 3000002000 -{pid} {second} 0", gpu=1)
    (stall,) = [line for line in tail.errors.splitlines() if " stall " in line]
    assert f"[{pid}]" in stall
    assert stall.endswith(" 3 s  userptr")
    assert "queue_evict" not in tail.errors


@pytest.mark.parametrize("options", [[], ["--realtime"]])
def test_a_descriptor_that_starts_to_fail(driver, tmp_path, options):
    driver.env["KFD_STANDIN_FAULTS"] = "1"
    path = tmp_path / "out.msgpack"
    with tracing(driver, "record", "-q", "-o", path, *options) as (record, pid):
        driver.emit(f"9 1 -{pid} a 1")
        wait_until(lambda: path.stat().st_size and read(path, r.QueueEvict))
        (driver.folder / "fail").write_text(str(errno.ENODEV))
        driver.emit(f"a 2 -{pid} a 0")
        wait_until(lambda: read(path, r.Lost))
        (driver.folder / "fail").unlink()
        driver.emit(f"9 3 -{pid} b 1", gpu=1)
    assert record.errors.count("cannot read GPU 40001's events any more (No such device)") == 1
    assert [each.time_ns for each in read(path, r.QueueEvict)] == [1, 3]
    assert [(each.where, each.count) for each in read(path, r.Lost)] == [("read_error", None)]


def test_asking_for_some_kinds_opens_only_their_descriptors(driver, tmp_path):
    events = "--events", "stall,reset_start"
    with tracing(driver, "record", "-o", tmp_path / "o", *events, fds_per_gpu=2):
        assert sorted(mask & 0x1FFF for mask in driver.masks().values()) == [14, 14, 768, 768]


@pytest.mark.parametrize(
    ("file", "number", "message"),
    [
        ("refuse", errno.EACCES, "cannot use /dev/kfd: Permission denied; join its group"),
        ("refuse", errno.EPERM, "add --device /dev/kfd"),
        ("refuse-40002", errno.EINVAL, "the driver refuses GPU 40002's events"),
        ("version", 3, "reports no faults, migrations or evictions"),
    ],
)
def test_a_refusal_is_explained_and_the_job_runs(driver, tmp_path, file, number, message):
    (driver.folder / file).write_text(str(number))
    done = cli("record", "-q", "-o", tmp_path / "o", "--", "echo", "ran", env=driver.env)
    assert done.stdout == "ran\n"
    assert message in done.stderr
    assert any(message in notice.text for notice in read(tmp_path / "o", r.Notice))


def limit_fds(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_64_gpus_under_a_low_limit_which_the_job_keeps(tmp_path, standin_library):
    driver = standin.StandIn(tmp_path / "driver", standin_library, gpus=64)
    job = "-q", "-o", tmp_path / "o", "--", "sh", "-c", "ulimit -n"
    assert cli("record", *job, env=driver.env, preexec_fn=limit_fds(64, 1024)).stdout == "64\n"
    assert len(driver.masks()) == 512


@pytest.mark.parametrize("limit", [*range(5, 16, 2), 20, 22, 28])
def test_too_few_descriptors(driver, tmp_path, limit):
    if limit == 28:  # with fewer default counters, that is enough
        perf.need_privilege()
    job = "-q", "-o", tmp_path / "o", "--", "echo", "ran"
    done = subprocess.run(
        [KFD_TRACER, "record", *job],
        env=driver.env,
        preexec_fn=limit_fds(limit, limit),
        capture_output=True,
        text=True,
    )
    assert done.returncode in (1, 126)
    assert "Traceback" not in done.stderr
    assert "ulimit" in done.stderr.splitlines()[-1]
    assert (done.stdout, (tmp_path / "o").exists()) == ("", False)


def test_a_tail_that_is_stuck_says_what_it_skipped_and_costs_the_file_nothing(driver, tmp_path):
    path, count = tmp_path / "out.msgpack", 0
    with tracing(driver, "tail", "--json", "--kind", "unmap", "-o", path) as (tail, pid):
        while count < 30_000:  # meanwhile nobody reads its output
            dropped = driver.dropped
            driver.emit("\n".join([f"b 1 -{pid} @1(1) a 1"] * 200))
            count += 200 * (driver.dropped == dropped)
    printed = [json.loads(line) for line in tail.errors.splitlines() if line.startswith("{")]
    skipped = sum(x["count"] for x in printed if x["kind"] == "lost" and x["where"] == "terminal")
    assert skipped > 0
    assert sum(x["kind"] == "unmap" for x in printed) + skipped == count
    assert len(read(path, r.Unmap)) == count


LIBRARY = """
import os, sys, trio, tracer

async def main():
    kfd = tracer.sources.Kfd(realtime=sys.argv[1] == "True")
    before = sorted(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
    async with tracer.open_trace(sources=[kfd]) as trace:
        stalls = trace.subscribe(tracer.records.Stall)
        print(os.getpid(), flush=True)
        print((await anext(stalls)).duration_ns)
    assert before == (sorted(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")))

trio.run(main)
"""


@pytest.mark.parametrize("realtime", [False, True])
def test_the_library_traces_its_own_process_and_leaves_nothing_open(driver, realtime):
    need(native.MODULE or not realtime, "the C part is not built")
    command = [sys.executable, "-c", LIBRARY, str(realtime)]
    with subprocess.Popen(command, env=driver.env, stdout=subprocess.PIPE) as program:
        pid = int(program.stdout.readline())
        driver.wait_for_reader()
        if sees_all_events():  # then it is we who must leave out the others, not the driver
            driver.emit(f"9 1 -{os.getpid()} a 1\na 2 -{os.getpid()} a 0")
        driver.emit(f"9 10 -{pid} a 1\na 52 -{pid} a 0")
        assert program.stdout.read() == b"42\n"
    assert program.returncode == 0
