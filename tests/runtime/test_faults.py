"""When something goes wrong, the job runs on with the right results and the user is told."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from support import cli, json_lines
from support.runtime import (
    GPU,
    VERSIONS,
    Rig,
    hsa_job,
    program,
    python_job,
    resume,
    wait_for_line,
    wait_for_pause,
)
from tracer.records import ApiCall, Copy, Kernel, KernelSymbol, Lost

every_version = pytest.mark.parametrize("version", VERSIONS)


def outcomes(activities):
    return sorted((one.outcome, one.duration_ns is None) for one in activities)


@every_version
def test_kill_9_of_the_job_keeps_what_was_complete_and_shows_the_hang(tmp_path, version):
    rig = Rig(tmp_path, version)
    rig.record(hsa_job("hang", "copies:2", "stuck-copy", "kernels:200", "die"), status=137)
    assert len(rig.check_kernels()) == 200
    unfinished = [kernel for kernel in rig.read(Kernel) if kernel.outcome != "complete"]
    assert sorted((k.dispatch_id, k.name, k.outcome) for k in unfinished) == [
        (1, "rig_hang", "open"),
        (2, "rig_scale", "open"),
    ]
    assert {(k.duration_ns, k.complete_ns, k.time_ns - k.dispatch_ns) for k in unfinished} == {
        (None, None, 0)
    }
    assert outcomes(rig.read(Copy)) == [("complete", False), ("complete", False), ("open", True)]


@every_version
def test_kill_9_of_the_tracer_leaves_the_job_running(tmp_path, version):
    rig = Rig(tmp_path, version, ROCM_RIG_KERNEL_US=5)
    job = hsa_job("kernels:10", "pause", "threads:200", "copies:4", "own-times:1", "stop")
    script = '"$@" && hsa_sample'
    with rig.running(["sh", "-c", script, "sh", *job]) as tracer:
        pid = wait_for_pause(tracer)
        tracer.kill()
        wait_for_line(tracer, f"process {pid} runs on untraced")
        resume(tracer)
        times, *rest = tracer.stdout.read().splitlines()
        assert tracer.stderr.read().count("runs on untraced") == 1  # the second process
    assert rest == ["done", "hsa_sample: 1 loads, 3 copies, 10 dispatches"]
    begin, end, copy_begin, copy_end = map(int, times.split())
    assert end - begin == pytest.approx(5000, abs=100)
    assert end <= copy_begin <= copy_end


def test_a_stopped_tracer_holds_nothing_up_and_overflow_is_counted(tmp_path):
    rig = Rig(tmp_path, ROCM_RIG_KERNEL_US=1)
    job = hsa_job("kernels:1000", "copies:10", "pause", "kernels:1")
    script = 'echo paused $$; read line; exec "$@"'
    options = "--runtime", "--runtime-buffer", "24K"
    with rig.running(["sh", "-c", script, "sh", *job], options) as tracer:
        wait_for_pause(tracer)
        tracer.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, tracer.pid, os.WSTOPPED)
        resume(tracer)
        wait_for_pause(tracer)
        tracer.send_signal(signal.SIGCONT)
        wait_for_line(tracer, "raise --runtime-buffer")
        resume(tracer)
        assert (tracer.stdout.read(), tracer.wait()) == ("done\n", 0)
    assert sorted(kernel.dispatch_id for kernel in rig.read(Kernel)) == [*range(1, 257), 1001]
    assert [(lost.where, lost.kinds, lost.count) for lost in rig.read(Lost)] == [
        ("runtime", ("copy",), 10),
        ("runtime", ("kernel",), 1000 - 256),
    ]


def test_a_destroyed_queue_orphans_its_kernels(tmp_path):
    rig = Rig(tmp_path)
    rig.record(hsa_job("hang", "kernels:2", "destroy-hang", "kernels:2", "stop"))
    assert outcomes(rig.read(Kernel)) == 4 * [("complete", False)] + 2 * [("orphaned", True)]


@pytest.mark.parametrize("uses_runtime", [0, 1])
def test_a_fork_disturbs_nothing(tmp_path, uses_runtime):
    rig = Rig(tmp_path)
    done = rig.record(hsa_job("kernels:5", "hang", f"fork:{uses_runtime}", "kernels:5"))
    assert done.stdout == "done\n"
    assert (len(rig.check_kernels()), len(rig.read(Kernel))) == (10, 12)
    assert ["forked child" in text for text in rig.notices()] == [True] * uses_runtime


def test_a_job_that_closes_our_socket_is_still_traced(tmp_path):
    rig = Rig(tmp_path)
    rig.record(hsa_job("kernels:5", "close-sockets", "kernels:2000"))
    assert len(rig.check_kernels()) == 2005


def test_a_job_that_cannot_have_a_buffer_runs_on(tmp_path):
    rig = Rig(tmp_path)
    done = rig.record(["sh", "-c", "ulimit -f 20000; exec hsa_sample"])
    assert "10 dispatches" in done.stdout
    assert "ulimit -f" in done.stderr
    assert (rig.read(Kernel), [lost.count for lost in rig.read(Lost)]) == ([], [None])


def other_tool():
    return program("other_tool", "-shared", "-fPIC")


@pytest.mark.parametrize("table", ["root", "core", "amd"])
def test_an_unknown_table_version_turns_tracing_off(tmp_path, table):
    rig = Rig(tmp_path, OTHER_TOOL=table)
    done = rig.record(["sh", "-c", f'HSA_TOOLS_LIB="{other_tool()} $HSA_TOOLS_LIB" hsa_sample'])
    assert "10 dispatches" in done.stdout
    assert "has version 9" in done.stderr
    assert (len(rig.notices()), rig.read(Kernel)) == (1, [])


@pytest.mark.parametrize("order", ["{ours}", "{theirs} {ours}"], ids=["after-us", "before-us"])
def test_a_tool_that_was_already_there_keeps_working(tmp_path, order):
    rig = Rig(tmp_path, OTHER_TOOL="intercept", HSA_TOOLS_LIB=other_tool())
    tools = order.format(ours="$HSA_TOOLS_LIB", theirs=other_tool())
    done = rig.record(["sh", "-c", f'HSA_TOOLS_LIB="{tools}" hsa_sample'])
    assert "other tool: 10 kernels" in done.stdout
    assert len(rig.check_kernels()) == 10


def other_hip(rig):
    """The real library under the name of a version whose layout we cannot know."""
    real = Path(rig.env["ROCM_RIG_PREFIX"], "lib/libamdhip64.so.6").read_bytes()
    renamed = rig.folder / "with space" / "libamdhip64.so.9"
    renamed.parent.mkdir()
    renamed.write_bytes(real.replace(b"libamdhip64.so.6\0", b"libamdhip64.so.9\0"))
    return renamed


def test_an_unknown_hip_has_its_layout_measured(tmp_path):
    rig = Rig(tmp_path)
    with rig.running(python_job("hip_job", other_hip(rig), "pause")) as tracer:
        wait_for_pause(tracer)
        wait_for_line(tracer, "had to be measured")
        resume(tracer)
        assert json.loads(tracer.stdout.read())["children"] == 0
        assert tracer.wait() == 0
    assert len(rig.calls_behind(rig.check_kernels())) >= 4


def test_calls_stay_off_where_the_layout_cannot_be_established(tmp_path):
    rig = Rig(tmp_path)
    # The throwaway process then cannot load the library that the job has.
    script = "import ctypes, os, runpy, sys; ctypes.CDLL(sys.argv[2]); os.remove(sys.argv[2])\n"
    script += "del sys.argv[0]; sys.path[0] = os.path.dirname(sys.argv[0])\n"
    script += "runpy.run_path(sys.argv[0])"
    python, *rest = python_job("hip_job", other_hip(rig), "pause")
    with rig.running([python, "-c", script, *rest]) as tracer:
        wait_for_pause(tracer)
        wait_for_line(tracer, "could not be established")
        resume(tracer)
        assert tracer.wait() == 0
    assert len(rig.check_kernels()) >= 4
    assert rig.read(ApiCall) == []


def test_a_kernels_name_stays_text(tmp_path):
    rig = Rig(tmp_path)
    name = b"\x1b[2J\n<b\xff\xc3"
    code = Path(rig.env["ROCM_RIG_CODE_OBJECT"]).read_bytes().replace(b"rig_scale", name)
    (odd := tmp_path / "a\x1bb\nc.hsaco").write_bytes(code)
    rig.env["ROCM_RIG_CODE_OBJECT"] = str(odd)
    del rig.env["ROCM_RIG_LOG"]
    rig.record(hsa_job("kernels:1"))
    expected = "\x1b[2J\n<b\\xff\\xc3"
    assert [(k.name, k.gpu_id) for k in rig.read(Kernel)] == [(expected, GPU)]
    assert [symbol.name for symbol in rig.read(KernelSymbol)] == [expected]
    shown = cli("tail", "--from", rig.recording).stdout
    assert "\x1b" not in shown
    assert shown.count("\\x1b[2J\\n<b\\xff\\xc3") == 2
    exported = json_lines(cli("export", rig.recording, "--format", "jsonl").stdout)
    assert [line["name"] for line in exported if line["kind"] == "kernel"] == [expected]


def settings_of(pid):
    pairs = (pair.partition("=") for pair in Path(f"/proc/{pid}/environ").read_text().split("\0"))
    return {name: value for name, _, value in pairs if name.startswith(("KFD_TRACER_SHIM", "HSA_"))}


def test_only_the_job_can_connect(tmp_path):
    rig = Rig(tmp_path)
    script = (
        f"echo paused $$; read line; KFD_TRACER_SHIM_SECRET={'0' * 32} hsa_sample; hsa_sample 2"
    )
    with rig.running(["sh", "-c", script]) as tracer:
        borrowed = rig.env | settings_of(wait_for_pause(tracer))
        outsider = hsa_job("kernels:7", "pause")
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(outsider, env=borrowed, text=True, **pipes) as process:
            wait_for_line(process, "runs on untraced")
            assert process.communicate("\n")[0].endswith("done\n")
        resume(tracer)
        assert tracer.wait() == 0
    kernels = rig.read(Kernel)
    assert (len(kernels), len({kernel.pid for kernel in kernels})) == (20, 1)
    assert rig.notices() == ["refused a process that is not part of the job"]


@pytest.mark.parametrize(
    ("script", "status", "is_said"),
    [
        ('exec "$0" crash', 134, True),
        ('"$0" crash || exit 1', 1, True),  # as torchrun reports a worker's crash
        ('"$0"; exit 1', 1, False),
        ('"$0"; kill -TERM $$', 143, False),
    ],
)
def test_a_job_that_dies_is_told_that_we_were_in_it(tmp_path, script, status, is_said):
    done = Rig(tmp_path).record(["sh", "-c", f"ulimit -c 0; {script}", *hsa_job()], status=status)
    assert ("again without --runtime" in done.stderr) == is_said
