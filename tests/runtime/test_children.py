"""The driver's events of every rank, without root, and none of them twice."""

import json
import os
import subprocess
import sys
import time
from collections import Counter

import pytest

from support import cli, need_root
from support.runtime import (
    VERSIONS,
    Rig,
    hsa_job,
    python_job,
    resume,
    unprivileged,
    wait_for_line,
    wait_for_pause,
)
from tracer.records import Kernel, Lost, Notice, QueueEvict, Stall, Throttle

# Workers, a grandchild, one that execs, and at last the launched process itself.
RANKS = [
    *("sh", "-c"),
    'hsa_sample & sh -c "hsa_sample 2; true" & "$0" kernels:6 exec & wait; exec "$0" kernels:4',
]


def run(rig, option, before):
    with rig.running([*RANKS, *hsa_job()], [option] if option else [], before=before) as tracer:
        errors = tracer.communicate()[1]
        assert tracer.returncode == 0, errors


def disturbed(folder, version="6.3.3"):
    return Rig(folder, version, ROCM_RIG_EVICT_EVERY=2, ROCM_RIG_THROTTLE_EVERY=10)


def check_events(rig):
    truth = [(x["pid"], x["begin_ns"], x["end_ns"] - x["begin_ns"]) for x in rig.log("eviction")]
    assert sorted(Counter(pid for pid, *_ in truth).values()) == [2, 5, 5, 10]
    assert sorted((s.pid, s.time_ns, s.duration_ns) for s in rig.read(Stall)) == sorted(truth)
    assert len(rig.read(QueueEvict)) == len(truth)
    assert len(rig.read(Throttle)) == len(rig.log("throttle")) == 3
    assert [lost for lost in rig.read(Lost) if lost.where != "driver"] == []
    assert [n.text for n in rig.read(Notice) if n.topic in ("coverage", "runtime")] == []


@pytest.mark.parametrize("version", VERSIONS)
def test_every_rank_without_root(tmp_path, version):
    run(rig := disturbed(tmp_path, version), "--children", unprivileged())
    check_events(rig)
    assert rig.read(Kernel) == []


def test_runtime_implies_children(tmp_path):
    run(rig := disturbed(tmp_path), "--runtime", unprivileged())
    check_events(rig)
    assert len(rig.read(Kernel)) == 44


@pytest.mark.parametrize("option", ["--children", "--runtime"])
def test_root_gets_nothing_twice(tmp_path, option):
    need_root()
    run(rig := disturbed(tmp_path), option, [])
    check_events(rig)


def test_without_it_the_workers_are_missed(tmp_path):
    run(rig := disturbed(tmp_path), "--no-children", unprivileged())
    assert len(rig.read(Stall)) == 2
    assert any("--no-children" in notice.text for notice in rig.read(Notice))


def test_children_leaves_nothing_in_the_job(tmp_path):
    rig = Rig(tmp_path)
    command = ["sh", "-c", '"$@"; true', "sh", *hsa_job("kernels:2", "pause")]

    def footprint(**options):
        """Count threads and descriptors. What stays is the least of several looks."""
        looks = []
        with rig.running(command, **options) as process:
            pid = wait_for_pause(process)
            for _ in range(20):
                looks.append([len(os.listdir(f"/proc/{pid}/{name}")) for name in ("task", "fd")])
                time.sleep(0.05)
            resume(process)
            assert process.wait() == 0
        return tuple(map(min, zip(*looks, strict=True)))

    untraced = footprint(traced=False)
    assert footprint(options=["--children"], before=unprivileged()) == untraced
    assert footprint(options=["--runtime"]) == (untraced[0] + 1, untraced[1] + 1)


def test_a_worker_whose_parent_has_exited_is_still_the_jobs(tmp_path):
    rig = disturbed(tmp_path)
    os.mkfifo(go := tmp_path / "go")
    script = '{ ( { read line <"$0"; hsa_sample; } & ); echo >"$0"; } | cat'
    with rig.running(["sh", "-c", script, go], before=unprivileged()) as tracer:
        assert "10 dispatches" in tracer.communicate()[0]
    assert (len(rig.check_kernels()), len(rig.read(Stall))) == (10, 5)


# A tracer that, once it has a worker's descriptors, looks for no more until the end.
INATTENTIVE = """
import sys, tracer.cli, tracer.sources.shim_processes as ranks
welcome = ranks.ShimProcesses._welcome
def welcome_and_doze(self, nursery):
    more = welcome(self, nursery)
    if self.arrivals:
        ranks.DRAIN_SECONDS = 600
        print("dozing", file=sys.stderr, flush=True)
    return more
ranks.ShimProcesses._welcome = welcome_and_doze
del sys.argv[0]
tracer.cli.main()
"""


def test_descriptors_from_after_an_exec_that_are_seen_only_after_the_exit(tmp_path):
    rig = disturbed(tmp_path)
    command = ["sh", "-c", '"$0" kernels:6 pause exec; "$0"', *hsa_job()]
    before = [*unprivileged(), sys.executable, "-Pc", INATTENTIVE]
    with rig.running(command, before=before) as tracer:
        wait_for_line(tracer, "dozing")
        assert tracer.communicate("\n")[0].endswith("done\ndone\n")
    assert len(rig.read(Stall)) == len(rig.log("eviction")) == 5
    assert len(rig.read(Kernel)) == 10


FORKING_LAUNCHER = """
import os, runpy, sys
for rank in "01":
    if not os.fork():
        os.environ["RANK"] = rank
        with open("/proc/self/comm", "w") as name:
            name.write(f"worker{rank}")
        runpy.run_path(sys.argv[1], run_name="__main__")
        os._exit(0)
os.wait(), os.wait()
"""


@pytest.mark.parametrize("options", [[], ["--runtime"]], ids=["default", "runtime"])
def test_workers_have_the_names_and_ranks_that_they_took_after_a_fork(tmp_path, options):
    rig = disturbed(tmp_path)
    command = [sys.executable, "-c", FORKING_LAUNCHER, python_job("hsa_job")[1]]
    with rig.running(command, options, before=unprivileged()) as process:
        assert process.wait() == 0
    report = json.loads(cli("report", "--json", rig.recording).stdout)
    stalled = [(p["name"], p["rank"]) for p in report["processes"] if p["stalls"]]
    assert sorted(stalled) == [("worker0", 0), ("worker1", 1)]
    assert report["hosts"][0]["versions"]["runtime"] == "HSA 1.14.0"


def test_a_worker_that_outlives_a_default_trace_hears_nothing_of_it(tmp_path):
    rig = Rig(tmp_path)
    with rig.running(["env", "-0"], [], before=unprivileged()) as process:
        environment = dict(item.split("=", 1) for item in process.stdout.read().split("\0") if item)
        process.wait()
    assert "HSA_TOOLS_LIB" in environment
    assert "ROCPROFILER_QUEUE_INTERPOSITION" not in environment
    done = subprocess.run(["hsa_sample"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
