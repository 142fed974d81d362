"""CuPy and AMD's own aqlprofile on the newest runtime, against the rig's log."""

import importlib.util
import json
from collections import Counter

import pytest

from support import cli, need
from support.runtime import NEWEST, Rig, hsa_job, python_job
from tracer.records import Allocation, DispatchCounters, Mark


@pytest.fixture(scope="module")
def compiled_kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("cupy-cache")


@pytest.fixture
def rig(tmp_path, compiled_kernels):
    need(importlib.util.find_spec("cupy"), "cupy-rocm-7-0 is not installed")
    settings = {"CUPY_CACHE_DIR": compiled_kernels, "ROCM_RIG_KERNEL_US": 5}
    return Rig(tmp_path, NEWEST, options=("--cupy",), **settings)


def record(rig, what):
    """Return the job's own kernels."""
    done = rig.record(python_job("cupy_job", what), timeout=400)
    assert "time stamps may be invalid" not in done.stderr
    assert rig.notices() == []
    return [kernel for kernel in rig.check_kernels() if kernel.name.startswith("cupy_add")]


def test_steps_have_their_ranges_calls_and_allocations(rig):
    kernels = record(rig, "steps")
    # CuPy links roctracer, so these come through the shared callback.
    assert [call.name for call in rig.calls_behind(kernels)] == 30 * ["hipModuleLaunchKernel"]
    *steps, finished = sorted(rig.read(Mark), key=lambda mark: mark.time_ns)
    assert [mark.name for mark in steps] == ["step 0", "step 1", "step 2"]
    assert (finished.name, finished.duration_ns) == ("finished", 0)
    for step in steps:
        end_ns = step.time_ns + step.duration_ns
        assert sum(step.time_ns < kernel.time_ns < end_ns for kernel in kernels) == 10
    assert (4 << 20, "device") in {(a.size_bytes, a.memory) for a in rig.read(Allocation)}


def test_graphs(rig):
    calls = rig.calls_behind(record(rig, "graph"))
    assert Counter(call.name for call in calls) == {
        "hipModuleLaunchKernel": 1,
        "hipGraphLaunch": 8 * 3000,
    }
    assert sorted(Counter(call.correlation_id for call in calls).values()) == [1] + 8 * [3000]


def test_forked_workers(rig):
    launches = Counter(kernel.pid for kernel in record(rig, "workers"))
    report = json.loads(cli("report", "--json", rig.recording).stdout)
    workers = [process for process in report["processes"] if process["kernels"]]
    assert {worker["rank"]: launches[worker["pid"]] for worker in workers} == {0: 10, 1: 20}
    assert all(worker["name"].startswith("python") for worker in workers)
    assert len(rig.read(Mark)) == 2 + 3


def test_the_real_aqlprofile_builds_our_packets(tmp_path):
    rig = Rig(tmp_path, NEWEST, options=("--with", "aqlprofile"))
    listed = json.loads(cli("list", "--json", env=rig.env).stdout)["gpu_counters"]["blocks"]
    assert {"SQ", "GRBM", "TCC"} <= {block["name"] for block in listed}
    rig.record(hsa_job("kernels:20"), ["--gpu-counters=SQ:4,GRBM:2", "--gpu-dispatches=1-5"])
    assert len(rig.check_kernels()) == 20
    # The rig's GPU skips the library's commands, so nothing is counted.
    assert [(one.dispatch_id, one.counters) for one in rig.read(DispatchCounters)] == [
        (number, {"SQ:4": 0, "GRBM:2": 0}) for number in range(1, 6)
    ]
    assert len(rig.log("pm4")) >= 3 * 5
