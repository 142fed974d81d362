"""In the VM rig: each paranoid level, throttling, and a clock that is ahead."""

import json
import sys
from pathlib import Path

import pytest

from support import in_vm, need_rig, perf


def test_on_debians_oldest_kernel(open_folder):
    need_rig("kfd-vm")
    perf.build_workload(open_folder / "workload")
    script = Path(__file__).with_name("in_vm.py")
    in_vm(sys.executable, script, "seen.json", share=open_folder, kernel="6.1")
    seen = json.loads((open_folder / "seen.json").read_text())

    assert "mount -t tracefs" in seen["unmounted"]
    assert "closed to this user" in seen["closed"]
    for answer, level in zip(seen["3"], (2, 1, 0), strict=True):
        assert f"is 3; run sysctl kernel.perf_event_paranoid={level}" in answer
        assert "CAP_SYS_ADMIN" in answer
    assert seen["2"][0] == "user only"
    assert "paranoid=1 as root, or run with CAP_PERFMON" in seen["2"][1]
    assert seen["1"][:2] == ["allowed", "allowed"]
    assert "paranoid=0" in seen["1"][2]
    assert seen["0"] == ["allowed"] * 3

    overflow = seen["overflow"]
    assert overflow["lost"] > 1500
    # The two sources start and stop a moment apart, in a process that is faulting too.
    assert overflow["samples"] + overflow["lost"] == pytest.approx(overflow["counted"], rel=0.1)
    share, filename = seen["after_suspend"]
    assert (0 < share < 1, filename) == (True, "./workload")
    assert seen["throttle"] == {"gaps": [["perf_throttle", None]], "notices": ["perf_throttle"]}
