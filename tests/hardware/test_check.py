"""As much of the hardware check as the rigs allow."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support import in_vm, need_program, need_rig
from support.host import compiled
from tracer.analysis.report.results import CauseTotal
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


@pytest.mark.parametrize(
    ("method", "stalls", "causes", "verdict"),
    [
        ("kprobes", 4, [("madvise", 42, 3), ("compaction", 7, 1)], "agrees"),
        ("kprobes", 4, [("madvise", 42, 3)], "DIFFERS"),
        ("kprobes", 4, [("madvise", 43, 4)], "DIFFERS"),
        ("kprobes", 0, [], "not exercised"),
        (None, 4, [], "cannot compare"),
    ],
)
def test_the_probes_verdict(method, stalls, causes, verdict):
    totals = [
        CauseTotal(cause=cause, culprit_pid=pid, culprit_name=None, stalls=count, stalled_ns=1)
        for cause, pid, count in causes
    ]
    assert runpy.run_path(str(CHECK))["probes_verdict"](method, stalls, totals, 42) == verdict


def test_the_whole_check_passes_on_the_kernels_own_events(open_folder, tmp_path):
    need_rig("kfd-vm")
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", open_folder / "hip.so"]
    subprocess.run([need_program("gcc"), *flags, CHECK.with_name("standin_hip.c")], check=True)
    # A guest compiles slowly, so leave it the bytecode of a recording and a report.
    python = compiled(CHECK, tmp_path)
    writes_bytecode = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([*python, "-m", "tracer", "demo"], check=True, env=writes_bytecode)
    output = in_vm(*python, CHECK, "--library", "./hip.so", share=open_folder, timeout=560).stdout
    assert output.startswith("SIMULATED")
    assert "Result: passed" in output
    without_xnack, with_xnack = output.split("HSA_XNACK=")[1:]
    assert re.search(r"faults +0 +0  not exercised", without_xnack)
    assert re.search(r"faults +4 +4  agrees", with_xnack)
    for run in without_xnack, with_xnack:
        assert re.search(r"ms stalled .* agrees", run)
        assert len(re.findall(r"pages to (gpu|host) +16384 +16384  agrees", run)) == 2
        assert re.search(r"causes: \d by madvise: agrees", run)
        assert re.search(r'versions: {"kernel": "6\.12', run)
