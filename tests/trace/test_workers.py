"""A job's workers, traced with no option and no privilege on the ROCm rig."""

import json
import subprocess
import sys

from support import KFD_TRACER, cli
from support.runtime import Rig, unprivileged
from tracer import records

WRAPPER = """#!/bin/sh
RANK=0 hsa_sample &
RANK=1 hsa_sample
wait
"""
LIBRARY = """
import subprocess, tracer
from tracer import sinks, sources

chosen = [sources.Host(), sources.Kfd(children=True)]
with tracer.sync.open_trace(sources=chosen, sinks=[sinks.File("trace.msgpack")]):
    subprocess.run(["./wrapper.sh"], check=True)
"""


def run(folder, *command):
    """Run it beside the wrapper. Return the rig, and the pid of each stall that its GPU had."""
    rig = Rig(folder, ROCM_RIG_EVICT_EVERY=5, ROCM_RIG_KERNEL_US=20_000)
    (folder / "wrapper.sh").write_text(WRAPPER)
    (folder / "wrapper.sh").chmod(0o755)
    subprocess.run([*unprivileged(), *command], cwd=folder, env=rig.env, check=True)
    stalled = sorted(line["pid"] for line in rig.log("eviction"))
    assert len(stalled) == 4
    return rig, stalled


def test_record_reports_the_stalls_of_a_wrappers_workers(tmp_path):
    rig, stalled = run(tmp_path, KFD_TRACER, "record", "--", "./wrapper.sh")
    report = json.loads(cli("report", "--json", rig.recording).stdout)
    workers = [process for process in report["processes"] if process["stalls"]]
    assert {process["pid"] for process in workers} == set(stalled)
    assert sorted((p["name"], p["rank"], p["stalls"], p["covered"]) for p in workers) == [
        ("hsa_sample", 0, 2, True),
        ("hsa_sample", 1, 2, True),
    ]
    assert [n.text for n in rig.read(records.Notice) if "cover" in n.topic] == []


def test_in_the_library_the_drivers_source_alone_covers_them(tmp_path):
    rig, stalled = run(tmp_path, sys.executable, "-c", LIBRARY)
    assert sorted(stall.pid for stall in rig.read(records.Stall)) == stalled
