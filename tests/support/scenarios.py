"""The stalls of known cause in tests/rigs/scenarios, and what a report must say of each."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support import RIGS, TESTS, cli, need_rig
from tracer.analysis import cause_words

ITSELF = "itself"


class Truth(NamedTuple):
    """`culprit` begins the culprit's name. `code` is on the line that made the call.

    `also` is another cause that the scenario really has.
    """

    cause: str
    culprit: str
    finding: str
    code: str | None = None
    also: str | None = None


def own(cause, code):
    return Truth(cause, ITSELF, "own-call-stalls", code)


def host(cause, culprit):
    return Truth(cause, culprit, "host-memory-stalls")


MADVISE = own("madvise", "madvise(buffer, 2 * MIB, MADV_DONTNEED)")
TRUTHS = {
    "madvise": MADVISE,
    "madvise+svm": MADVISE,
    "madvise-beside-compaction": MADVISE,
    "madvise-beside-migration": MADVISE,
    "madvise-beside-numa": MADVISE,
    "mprotect": own("mprotect", "mprotect(buffer"),
    "munmap": own("munmap", "munmap(area"),
    "mremap": own("mremap", "mremap(area"),
    "fork": own("fork", "child = fork()"),
    "move-pages": own("move_pages", "SYS_move_pages"),
    "mbind-move": own("move_pages", "SYS_mbind, buffer, PAGE"),
    "python-fork": own("fork", "os.fork()"),
    "python-preexec": own("fork", "_fork_exec("),
    "free": own("brk", "free(blocks"),
    "free+40m": own("munmap", "free(blocks"),
    "punch-hole": Truth("unknown", ITSELF, "unexplained-stalls", "fallocate("),
    "numa": Truth("numa_balancing", ITSELF, "numa-balancing"),
    "compact": host("compaction", "scenario"),
    "direct-compaction": host("compaction", "workload"),
    "kcompactd": host("compaction", "kcompactd"),
    "cgroup-reclaim": host("reclaim", "workload"),
    "cgroup-reclaim-file": host("reclaim", "workload")._replace(also="writeback"),
    "kswapd": host("reclaim", "kswapd"),
    "khugepaged": host("khugepaged", "khugepaged"),
    "ksm": host("ksm", "ksmd"),
    "writeback": host("writeback", "kworker"),
    "vram": Truth("vram", "workload", "vram-oversubscribed"),
    "close": Truth("descriptor_close", "", "descriptor-close"),
    "suspend": Truth("suspend", ITSELF, "suspended"),
}
IDLE = ["idle", "idle+abrupt", "spawn", "python-subprocess"]


def run_guest(folder, *parts, kernel="6.12", timeout=1500, qemu=""):
    """Boot once, with Debian's real amdgpu beside the rig's module, for tests/causes/guest.py."""
    need_rig("kfd-vm")
    folder.chmod(0o777)
    options = [f"--kernel={kernel}", f"--share={folder}", f"--timeout={timeout}", "--module=amdgpu"]
    done = subprocess.run(
        [RIGS / "scenarios/run", *options, "--", sys.executable, TESTS / "causes/guest.py", *parts],
        cwd=folder,
        env=os.environ | {"QEMU_ARGS": qemu, "WORKLOAD_FOLDER": str(folder)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return Guest(folder)


def part(name, scenarios):
    return f"{name}={','.join(scenarios)}"


class Guest:
    """What a boot left in its folder."""

    def __init__(self, folder):
        self.folder = folder

    def seen(self, part):
        return json.loads((self.folder / f"{part}.json").read_text())

    def pid(self, run, scenario):
        lines = (self.folder / f"{run}.out").read_text().splitlines()
        return int(dict(line.split() for line in lines)[scenario])

    def path(self, run):
        return self.folder / ("flight" if run == "flight" else f"{run}.msgpack")

    def report(self, run, scenario):
        """The report on one scenario's job, and its pid."""
        pid = self.pid("proven" if run == "guessed" else run, scenario)
        return json.loads(cli("report", "--json", "--pid", pid, self.path(run)).stdout), pid


def source_line(site):
    return Path(site["file"]).read_text().splitlines()[site["line"] - 1]


def check_proven(guest, run, scenario):
    """The commonest cause is the true one, with its culprit and its line."""
    truth = TRUTHS[scenario]
    report, pid = guest.report(run, scenario)
    (process,) = report["processes"]
    totals = [total for total in process["causes"] if total["cause"] == truth.cause]
    true_stalls = sum(
        t["stalls"] for t in process["causes"] if t["cause"] in (truth.cause, truth.also)
    )
    assert 2 * true_stalls >= process["stalls"] > 0, process["causes"]
    if truth.culprit == ITSELF:
        (total,) = totals
        assert total["culprit_pid"] == pid
    else:
        named = [total for total in totals if total["culprit_name"]]  # the rest are a sum
        total = next(t for t in named if t["culprit_name"].startswith(truth.culprit))
        assert total["culprit_pid"] not in (None, pid)
        assert truth.culprit == "kworker" or "kworker" not in total["culprit_name"]
    if truth.code:
        assert truth.code in source_line(total["sites"][0])
    found = [finding for finding in report["findings"] if finding["id"] == truth.finding]
    # One brief stall in a long run is rightly no finding.
    if sum(total["stalled_ns"] for total in totals) > max(process["observed_ns"] // 50, 10**7):
        assert found, report["summary"]
        assert found[0]["proven"] == (truth.cause != "unknown")
        assert "likely" not in found[0]["title"]
    return report


def check_no_wrong_guess(guest, scenario):
    """Without probes nothing is proven, and whatever is called likely is true."""
    truth = TRUTHS[scenario]
    report, _ = guest.report("guessed", scenario)
    assert report["processes"][0]["stalls"] > 0
    assert report["processes"][0]["causes"] == []
    words = "ran out of memory" if truth.cause == "vram" else cause_words.label(truth.cause)
    for finding in report["findings"]:
        assert not finding["proven"]
        assert "likely" not in finding["title"] or words in finding["title"]


def check_idle(guest, scenario):
    for run in "proven", "guessed":
        pid = guest.pid("proven", scenario)
        report = json.loads(cli("report", "--json", guest.path(run)).stdout)
        mine = [process for process in report["processes"] if process["pid"] == pid]
        assert [(p["stalls"], p["causes"]) for p in mine] in ([], [(0, [])])
        assert all(each["pid"] != pid for f in report["findings"] for each in f["processes"])
