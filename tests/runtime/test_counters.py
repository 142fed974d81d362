"""Per-dispatch counters, on the real runtimes with the rig's stand-in for aqlprofile."""

import json
from itertools import pairwise

import pytest

import tracer
from support import cli
from support.runtime import GPU, VERSIONS, Rig, hsa_job
from tracer import records, sources
from tracer.records import DispatchCounters, Kernel
from tracer.runtime import Profile

CYCLES = 170_000  # of the rig's 100 µs kernel
IDENTITY = (
    *("pid", "tid", "dispatch_id", "correlation_id", "name", "gpu_id", "queue_id"),
    *("time_ns", "duration_ns", "dispatch_ns", "complete_ns"),
)


def identities(found):
    return {tuple(getattr(record, name) for name in IDENTITY) for record in found}


def check_one_at_a_time(rig):
    for earlier, later in pairwise(rig.log("kernel", "hip_blit")):
        assert earlier["end_ns"] <= later["begin_ns"]


@pytest.mark.parametrize("version", VERSIONS)
def test_values_equal_the_rigs(tmp_path, version):
    rig = Rig(tmp_path, version, counters=True)
    options = "--gpu-counters", "SQ_WAVES,GRBM_GUI_ACTIVE", "--gpu-counters", "sq:0x4, TCC_CYCLE"
    done = rig.record(hsa_job("kernels:150", "queues:20", "own-times:1", "stop"), options)
    assert "one at a time" in done.stderr
    assert "deadlocks" in done.stderr
    assert "real hardware" in done.stderr
    kernels, counted = rig.check_kernels(), rig.read(DispatchCounters)
    assert identities(counted) == identities(kernels)
    assert len(counted) == 311
    widths = {kernel.dispatch_id: kernel.grid[0] for kernel in kernels}
    for one in counted:
        waves = -(-widths[one.dispatch_id] // 32) * 2 * 3
        assert one.counters == {
            "SQ_WAVES": waves,
            "GRBM_GUI_ACTIVE": CYCLES,
            "sq:0x4": waves,
            "TCC_CYCLE": waves * (1 + 2 + 3 + 4),  # one of each from its four instances
        }
    check_one_at_a_time(rig)
    begin, end = map(int, done.stdout.split()[:2])
    assert end - begin == pytest.approx(100_000, abs=100)


def test_a_profile_chooses_kernels_and_dispatches(tmp_path):
    rig = Rig(tmp_path, counters=True)
    options = ["--gpu-counters", "SQ_WAVES,GRBM:2", "--gpu-dispatches", "3-6"]
    rig.record(["hip_sample", 3], [*options, "--gpu-kernels", "rig::sh*<int>", "--gpu-kernels=zz"])
    kernels, counted = rig.check_kernels(), rig.read(DispatchCounters)
    shifts = sorted((k for k in kernels if "shift" in k.name), key=lambda k: k.dispatch_id)
    assert identities(counted) == identities(shifts[2:6])
    assert [one.counters for one in counted] == 4 * [{"SQ_WAVES": 16, "GRBM:2": CYCLES}]
    assert {call.name for call in rig.calls_behind(counted)} == {"hipLaunchKernel"}
    for one in counted:  # the kernels that were not chosen keep out of the way too
        middle = one.time_ns + one.duration_ns // 2
        near = [k for k in kernels if abs(k.time_ns + k.duration_ns // 2 - middle) < 99_000]
        assert len(near) == 1


def test_a_profile_that_matches_nothing_says_so(tmp_path):
    rig = Rig(tmp_path, counters=True)
    done = rig.record(["hsa_sample"], ["--gpu-counters=SQ_WAVES", "--gpu-kernels=gemm"])
    assert "no kernel was counted" in done.stderr
    assert len(rig.check_kernels()) == 10


def test_libraries_that_read_on_stop_or_do_not_name_their_blocks(tmp_path):
    rig = Rig(tmp_path, counters=True, AQLPROFILE_READ_API=0, ROCM_RIG_NO_BLOCK_NAMES=1)
    rig.record(["hsa_sample"], ["--gpu-counters=SQ_WAVES,TCC_CYCLE", "--gpu-dispatches=9-"])
    assert [(one.dispatch_id, one.counters) for one in rig.read(DispatchCounters)] == [
        (number, {"SQ_WAVES": 16, "TCC_CYCLE": 160}) for number in (9, 10)
    ]


def test_a_destroyed_queue_does_not_hold_up_the_line(tmp_path):
    rig = Rig(tmp_path, counters=True)
    rig.record(hsa_job("hang", "destroy-hang", "kernels:4", "stop"), ["--gpu-counters=SQ_WAVES"])
    assert [one.dispatch_id for one in rig.read(DispatchCounters)] == [3, 4, 5, 6]


def test_a_job_without_the_library_runs_uncounted(tmp_path):
    rig = Rig(tmp_path, counters=True)
    without = Rig(tmp_path).env["LD_LIBRARY_PATH"]
    done = rig.record(["env", f"LD_LIBRARY_PATH={without}", "hsa_sample"], ["--gpu-counters=SQ:4"])
    assert "GPU counters are off" in done.stderr
    assert len(rig.check_kernels()) == 10


@pytest.mark.parametrize(
    ("counters", "message"),
    [
        ("GRBM:0,GRBM:1,GRBM_GUI_ACTIVE", "GRBM block of gfx90a counts at most 2 at once, and 3"),
        ("SQ_WAVE", "has no SQ_WAVE for gfx90a: did you mean SQ_WAVES?"),
        ("RIG_OTHER_CHIP", "has no RIG_OTHER_CHIP for gfx90a"),
        ("RIG_BUSY_SHARE", "worked out, as GRBM_GUI_ACTIVE/GRBM_COUNT"),
        ("TA:1", "gfx90a has no block TA: it has GRBM, SQ, TCC"),
        (None, "libhsa-amd-aqlprofile64.so was not found"),
    ],
)
def test_a_profile_is_checked_before_the_job_starts(tmp_path, counters, message):
    rig = Rig(tmp_path, counters=counters is not None)
    done = rig.record(["echo", "started"], ["--gpu-counters", counters or "SQ_WAVES"], status=1)
    assert message in done.stderr.splitlines()[-1]
    assert (done.stdout, rig.recording.exists()) == ("", False)


def test_list_shows_the_blocks_and_their_limits(tmp_path):
    env = Rig(tmp_path, counters=True).env
    blocks = json.loads(cli("list", "--json", env=env).stdout)["gpu_counters"]["blocks"]
    assert [
        (b["gpu_id"], b["name"], b["limit"], b["instances"], b["counters"]) for b in blocks
    ] == [
        (GPU, "GRBM", 2, 1, {"GRBM_COUNT": 0, "GRBM_GUI_ACTIVE": 2}),
        (GPU, "SQ", 8, 1, {"SQ_WAVES": 4}),
        (GPU, "TCC", 4, 4, {"TCC_CYCLE": 1}),
    ]
    shown = cli("list", "--all", env=env).stdout
    assert "    SQ: 8 at once, 1 named counter\n      SQ_WAVES\n" in shown
    assert "hsa-amd-aqlprofile" in cli("list", env=Rig(tmp_path).env).stdout


async def test_a_callback_and_a_subscriber_get_each_dispatch(tmp_path):
    called = []
    profile = Profile("SQ_WAVES", kernels="shift", dispatches=range(2, 9), callback=called.append)
    env = Rig(tmp_path, counters=True).env
    async with (
        tracer.open_trace(
            sources=[sources.Runtime(profile=profile)], command=hsa_job("kernels:6"), env=env
        ) as trace,
        trace.subscribe(DispatchCounters) as results,
    ):
        received = [result async for result in results]
    assert received == called
    assert [(r.dispatch_id, r.name, r.gpu_id, r.counters) for r in called] == [
        (4, "rig_shift", GPU, {"SQ_WAVES": 24}),
        (6, "rig_shift", GPU, {"SQ_WAVES": 36}),
    ]


async def test_a_callback_that_fails_stops_nothing_else(tmp_path):
    source = sources.Runtime(profile=Profile("SQ_WAVES", callback=lambda result: 1 / 0))
    env = Rig(tmp_path, counters=True).env
    async with (
        tracer.open_trace(sources=[source], command=hsa_job("kernels:6"), env=env) as trace,
        trace.subscribe(Kernel, records.Notice) as subscription,
    ):
        received = [record async for record in subscription]
    assert sum(isinstance(record, Kernel) for record in received) == 6
    assert sum("ZeroDivisionError" in getattr(record, "text", "") for record in received) == 1
