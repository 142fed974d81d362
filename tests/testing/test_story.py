"""A scripted story arrives as the records that it describes."""

import os

import pytest

import tracer
from tracer import records
from tracer.testing import SimulatedGpu, Story

S = 10**9


def told(story, *kinds, paced=False):
    with tracer.sync.open_trace(sources=[SimulatedGpu(story, paced=paced)]) as trace:
        found = list(trace.subscribe(*kinds))
    assert trace.header.simulated
    return found


def test_a_stall_a_fault_and_a_reset():
    story = Story().stall(5, trigger="ttm", retries=3).wait(1).vm_fault().reset(2)
    kinds = records.Stall, records.VmFault, records.ResetStart, records.ResetEnd
    stall, other, fault, start, end = told(story, *kinds)
    assert (stall.pid, stall.duration_ns, stall.retries) == (os.getpid(), 5 * S, 3)
    assert (stall.triggers, other.triggers) == (("ttm",), ("ttm",))
    assert stall.gpu_id != other.gpu_id
    assert fault.time_ns == start.time_ns == stall.time_ns + 6 * S
    assert end.time_ns - start.time_ns == 2 * S


def test_a_reset_that_fails_has_no_end():
    (start,) = told(Story().reset(recovers=False), records.ResetStart, records.ResetEnd)
    assert isinstance(start, records.ResetStart)


@pytest.mark.parametrize("paced", [False, True])
def test_a_mark_goes_around_a_story(paced):
    story = Story().mark("step", 0.01, number=1).mark("step", Story().stall(0.05), number=2)
    first, stall, _, second = told(story, records.Mark, records.Stall, paced=paced)
    assert (first.values, first.duration_ns) == ({"number": 1}, S // 100)
    assert (second.time_ns, second.duration_ns) == (stall.time_ns, stall.duration_ns)


@pytest.mark.parametrize(
    "script",
    [lambda s: s.wait(-1), lambda s: s.stall(1, trigger="usrptr"), lambda s: s.reset(1e99)],
)
def test_a_mistake_in_the_script_is_refused_at_once(script):
    with pytest.raises(ValueError, match="is not"):
        script(Story())


def test_a_story_that_would_begin_before_the_boot():
    with pytest.raises(tracer.UnavailableError, match="before this machine booted"):
        told(Story().wait(9 * 10**8))
