"""As much of the hardware check as the rigs allow: host/test_vm.py has real events."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support import need_rig
from tracer.kfd import topology

CHECK = Path(__file__).with_name("check.py")
OURS = {"stalls": 4, "stalled_ns": 400e6, "faults": 8, "bytes_to_gpu": 40960, "bytes_to_host": 0}
DRIVERS = {"evicted_ms": 410, "faults": 90, "page_in": 9, "page_out": 0}


@pytest.mark.parametrize(
    ("ours", "drivers", "lost", "row", "verdict"),
    [
        ({}, {}, False, 0, "agrees"),
        ({"stalled_ns": 800e6}, {}, False, 0, "DIFFERS"),
        ({"stalled_ns": 40e6}, {}, False, 0, "DIFFERS"),
        ({"stalled_ns": 40e6}, {}, True, 0, "cannot compare"),
        ({}, {}, False, 1, "agrees"),
        ({"faults": 0}, {}, False, 1, "DIFFERS"),
        ({"faults": 91}, {}, True, 1, "DIFFERS"),
        ({}, {"faults": None}, False, 1, "cannot compare"),
        ({}, {}, False, 2, "agrees"),
        ({}, {"page_in": 11}, False, 2, "DIFFERS"),
        ({}, {}, False, 3, "not exercised"),
    ],
)
def test_verdicts(ours, drivers, lost, row, verdict):
    compare = runpy.run_path(str(CHECK))["compare"]
    assert compare(OURS | ours, DRIVERS | drivers, 4096, lost)[row][3] == verdict


def test_without_a_gpu_it_skips_with_the_reason():
    if topology.list_gpus():
        pytest.skip("this machine has a GPU: run nox -s hardware")
    done = subprocess.run([sys.executable, CHECK], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("skipped: there is no AMD GPU")


def test_the_workload_runs_on_the_real_hip_runtime():
    rig = need_rig("rocm-rig") / "rocm-rig"
    command = [sys.executable, rig, "--", sys.executable, CHECK]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("SIMULATED") and "Result: inconclusive" in done.stdout
    assert done.stdout.count("bounce: ran; evict: ran") == 2
