"""ROCTX ranges from the real library, and sharing its callback and HIP's with roctracer."""

import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest

from support.runtime import (
    NEWEST,
    Rig,
    program,
    python_job,
    resume,
    wait_for_line,
    wait_for_pause,
)
from tracer.records import Allocation, ApiCall, Lost, Mark


def job(steps):
    return python_job("ranges_job", *steps.split())


def beside_roctracer(folder, version="sid"):
    other = program("other_tracer", "-shared", "-fPIC", called="libroctracer64.so.4")
    return Rig(folder, version, OTHER_TRACER=other)


def losses(rig):
    return [lost for lost in rig.read(Lost) if lost.where == "runtime"]


def times_worked(rig):
    """How often the job's `work` shows in calls, allocations and ranges."""
    calls = Counter(call.name for call in rig.read(ApiCall))
    return calls["hipDeviceSynchronize"], len(rig.read(Allocation)), len(rig.read(Mark))


def test_every_kind_of_range(tmp_path):
    rig = Rig(tmp_path, NEWEST)
    rig.record(job("load_roctx start every_kind die_in_a_range"), status=137)
    marks = sorted(rig.read(Mark), key=lambda mark: mark.time_ns)
    assert [(mark.name, mark.outcome) for mark in marks] == [
        ("outer", "complete"),
        ("instant \x1b\\xff", "complete"),
        ("across threads", "complete"),
        ("x" * 1024, "complete"),
        ("", "complete"),
        ("fatal", "open"),
    ]
    outer, instant, across, inner, _, fatal = marks
    assert (instant.duration_ns, fatal.duration_ns) == (0, None)
    assert inner.duration_ns >= 10_000_000
    ends = [mark.time_ns + mark.duration_ns for mark in (inner, outer, across)]
    assert ends == sorted(ends)
    assert {mark.tid for mark in marks} == {outer.pid}
    assert ["start we had not seen" in text for text in rig.notices()] == [True]
    assert losses(rig) == []


def test_ranges_that_do_not_fit_are_counted(tmp_path):
    rig = Rig(tmp_path, NEWEST)
    with rig.running(job("load_roctx start settle flood settle")) as tracer:
        wait_for_pause(tracer)
        tracer.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, tracer.pid, os.WSTOPPED)
        resume(tracer)
        wait_for_pause(tracer)
        tracer.send_signal(signal.SIGCONT)
        assert "use fewer ranges" in tracer.communicate("\n")[1]
    marks, (lost,) = rig.read(Mark), losses(rig)
    assert [mark.name for mark in marks] == [f"step {n}" for n in range(len(marks))]
    assert {mark.outcome for mark in marks} == {"complete"}
    assert (lost.kinds, lost.count) == (("mark",), 100_000 - len(marks))


def test_roctx_that_is_loaded_late(tmp_path):
    rig = Rig(tmp_path, "sid")
    with rig.running(job("start load_roctx settle work")) as tracer:
        wait_for_line(tracer, "loaded ROCTX after")
        tracer.communicate("\n")
    assert [mark.name for mark in rig.read(Mark)] == ["work"]


@pytest.mark.parametrize("version", ["sid", NEWEST])
def test_neither_we_nor_roctracer_lose_anything(tmp_path, version):
    rig = beside_roctracer(tmp_path, version)
    steps = "load_roctx load_other start work other_on work work other_off work other_counts"
    assert rig.record(job(steps)).stdout == "6 6 4\n"
    assert times_worked(rig) == (4, 4, 4)
    assert (losses(rig), rig.notices()) == ([], [])


def test_a_roctracer_that_was_tracing_before_we_came(tmp_path):
    rig = beside_roctracer(tmp_path)
    steps = "load_roctx load_other other_on start work other_off settle work other_counts"
    with rig.running(job(steps)) as tracer:
        wait_for_line(tracer, "roctracer took over for a moment")
        wait_for_line(tracer, "roctracer took over for a moment")
        assert tracer.communicate("\n")[0].endswith("4 4 2\n")
    assert times_worked(rig) == (2, 2, 2)
    assert {(lost.kinds[0], lost.count) for lost in losses(rig)} == {
        ("api_call", None),
        ("mark", None),
    }


def test_a_roctracer_that_is_loaded_late(tmp_path):
    rig = beside_roctracer(tmp_path)
    with rig.running(job("load_roctx start work load_other other_on settle work")) as tracer:
        wait_for_line(tracer, "roctracer took over for a moment")
        wait_for_line(tracer, "roctracer took over for a moment")
        tracer.communicate("\n")
    assert times_worked(rig) == (2, 2, 2)


def test_on_any_doubt_the_callback_is_left_to_roctracer(tmp_path):
    rig = beside_roctracer(tmp_path)
    # The throwaway process then cannot load the HIP that the job has.
    copy = shutil.copy(Path(rig.env["ROCM_RIG_PREFIX"], "lib/libamdhip64.so"), tmp_path)
    rig.env |= {"COPY_OF_HIP": copy, "LD_LIBRARY_PATH": f"{tmp_path}:{rig.env['LD_LIBRARY_PATH']}"}
    done = rig.record(job("load_roctx load_other remove_hip start other_on work other_counts"))
    assert done.stdout == "3 3 2\n"
    assert times_worked(rig) == (0, 0, 1)
    assert ["left to roctracer" in text for text in rig.notices()] == [True]
