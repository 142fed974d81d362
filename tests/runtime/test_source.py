"""`sources.Runtime` and its options: starting, stopping, and what the user is told."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import tracer
from support import cli, open_fds
from support.runtime import PROGRAMS, Rig, hsa_job, need_shim
from tracer import sources
from tracer.records import Kernel
from tracer.runtime import Profile, buffer
from tracer.sources import shim_processes as ranks


def mapped_buffers():
    return Path("/proc/self/maps").read_text().count("memfd:kfd-tracer")


class CancelAtStep(trio.abc.Instrument):
    """Cancels a scope when the trace's tasks have had so many turns."""

    def __init__(self, scope, steps):
        self.scope, self.steps = scope, steps

    def before_task_step(self, task):
        self.steps -= 1
        if self.steps < 0:
            self.scope.cancel()


async def test_cancellation_at_every_step_leaks_nothing(tmp_path):
    env = Rig(tmp_path).env
    command = hsa_job("hang", "kernels:1", "forever")
    before = open_fds(), dict(os.environ)
    for steps in itertools.count():
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(canceller := CancelAtStep(scope, steps))
            try:
                async with (
                    tracer.open_trace(
                        sources=[sources.Runtime(buffer_bytes=1 << 16)],
                        command=command,
                        env=env,
                    ) as trace,
                    trace.subscribe(Kernel) as kernels,
                ):
                    await anext(kernels)
                    scope.cancel()
                    steps = None
                    await trio.sleep_forever()
            finally:
                trio.lowlevel.remove_instrument(canceller)
        assert (open_fds(), dict(os.environ), mapped_buffers()) == (*before, 0)
        if steps is None:
            break


async def test_a_trace_that_ends_first_shows_what_was_running_and_lets_the_job_go(tmp_path, capfd):
    os.mkfifo(go := tmp_path / "go")
    job = hsa_job("hang", "kernels:1", "pause", "kernels:2000", "copies:2")
    command = ["sh", "-c", 'exec "$@" <>"$0"', go, *job]
    async with (
        tracer.open_trace(
            sources=[sources.Runtime()], command=command, env=Rig(tmp_path).env
        ) as trace,
        trace.subscribe(Kernel) as kernels,
    ):
        assert (await anext(kernels)).outcome == "complete"
        trace.stop()
        assert [kernel.outcome async for kernel in kernels] == ["open", "open"]
        assert mapped_buffers() == 0
        go.write_text("\n")
    assert trace.exit_status == 0
    assert capfd.readouterr().err == ""


async def test_processes_come_and_go_and_too_many_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "MAX_PROCESSES", 1)
    os.mkfifo(go := tmp_path / "go")
    script = '"$1" kernels:1 pause <>"$0" | { read line; hsa_sample; cat; }; read line <"$0"'
    async with (
        tracer.open_trace(
            sources=[sources.Runtime()],
            command=["sh", "-c", script, go, *hsa_job()],
            env=Rig(tmp_path).env,
        ) as trace,
        trace.subscribe(tracer.records.Lost) as losses,
    ):
        assert (await anext(losses)).count is None
        assert "use the GPU at once" in trace.notices[0].text
        assert mapped_buffers() == 1
        go.write_text("\n")
        while mapped_buffers():
            await trio.sleep(0.01)
        await trio.Path(go).write_text("\n")


def test_a_script_can_trace_itself(tmp_path):
    rig = Rig(tmp_path)
    script = f"""
import os, hsa_job, tracer
before = dict(os.environ)
for name, work in ("trace", hsa_job.main), ("again", int):
    file = tracer.sinks.File(f"{tmp_path}/{{name}}.msgpack")
    with tracer.sync.open_trace(sources=[tracer.sources.Runtime()], sinks=[file]):
        work()
assert dict(os.environ) == before
"""
    env = rig.env | {"PYTHONPATH": os.pathsep.join([str(PROGRAMS), *sys.path])}
    subprocess.run([sys.executable, "-Bc", script], env=env, check=True)
    assert len(rig.check_kernels()) == 5
    rig.recording = tmp_path / "again.msgpack"
    assert len(rig.read(tracer.records.CodeObjectLoad)) == 1
    assert ["only this process's code objects" in text for text in rig.notices()] == [True]


def copy_of_package(folder):
    """The environment in which the command runs from a copy of the package in this folder."""
    shutil.copytree(Path(tracer.__file__).parent, folder / "tracer")
    return {"PYTHONPATH": str(folder)}


def test_a_path_with_spaces_and_quotes(tmp_path):
    rig = Rig(tmp_path, **copy_of_package(tmp_path / 'my "best" \\ tools'))
    done = rig.record(["sh", "-c", "printenv HSA_TOOLS_LIB; hsa_sample"])
    assert 'my\\ \\"best\\"' in done.stdout
    assert len(rig.check_kernels()) == 10


def test_without_the_shim_there_is_one_clear_line(tmp_path):
    env = os.environ | copy_of_package(tmp_path)
    (tmp_path / "tracer/runtime" / buffer.SHIM.name).unlink(missing_ok=True)
    for option in "--runtime", "--children":
        done = cli("record", option, "--", "echo", "started", env=env, cwd=tmp_path, status=1)
        (line,) = done.stderr.splitlines()
        assert line.endswith("was not built: install a C compiler, then reinstall kfd-tracer")
        assert done.stdout == ""
    assert not (tmp_path / "trace.msgpack").exists()


def test_a_job_that_never_starts_the_runtime_is_explained(tmp_path):
    need_shim()
    env = os.environ | {"HSA_TOOLS_LIB": '"/my tools/a.so" b.so'}
    done = cli("record", "--runtime", "--", "printenv", "HSA_TOOLS_LIB", env=env, cwd=tmp_path)
    assert done.stdout.endswith(f'{buffer.SHIM.name} "/my tools/a.so" b.so\n')
    assert "no process of the job started the ROCm runtime" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--runtime", "--runtime needs a command to launch"),
        ("--children --pid 1", "--children needs a command"),
        ("--gpu-counters SQ_WAVES --pid 1", "--gpu-counters needs a command"),
        ("--gpu-kernels a -- true", "need --gpu-counters"),
        ("--runtime-buffer 1M -- true", "needs --runtime"),
        ("--runtime --runtime-buffer 2G -- true", "from 16 KiB to 1 GiB"),
        ("--gpu-counters SQ:x -- true", "'SQ:x' is not a GPU counter"),
        ("--gpu-counters , -- true", "needs 1 to 128 counters"),
        ("--gpu-counters A --gpu-dispatches 0-4 -- true", "counting from 1"),
        ("--gpu-counters A --gpu-dispatches 5-4 -- true", "is not a range"),
    ],
)
def test_wrong_usage(tmp_path, arguments, message):
    (line,) = cli("record", *arguments.split(), status=2, cwd=tmp_path).stderr.splitlines()
    assert message in line


async def test_wrong_use_of_the_library():
    with pytest.raises(TypeError, match="Profile"):
        sources.Runtime(profile=["SQ_WAVES"])
    with pytest.raises(ValueError, match="only in one job"):
        async with tracer.open_trace(sources=[sources.Runtime()], all_processes=True):
            pass
    counting = sources.Runtime(profile=Profile("SQ_WAVES"))
    with pytest.raises(tracer.UnavailableError, match="before the job starts"):
        async with tracer.open_trace(sources=[counting], pid=os.getppid()):
            pass
