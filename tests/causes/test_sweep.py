"""Every scenario and every remedy in the VM rig. It is slow: `nox -s scenarios` runs it."""

import json
import os

import pytest

from support import cli, scenarios
from support.scenarios import IDLE, TRUTHS, part

pytestmark = pytest.mark.skipif(
    os.environ.get("KFD_TRACER_SWEEP") != "1", reason="nox -s scenarios runs this"
)

# Each scenario with a remedy applied, and the scenario that it cures.
REMEDIES = {
    "compact+mlock+unevictable0": "compact",
    "compact+huge": "compact",
    "kcompactd+proactiveness0": "kcompactd",
    "cgroup-reclaim+mlock": "cgroup-reclaim",
    "cgroup-reclaim+swapoff": "cgroup-reclaim",
    "khugepaged+nohuge": "khugepaged",
    "khugepaged+thp-madvise": "khugepaged",
    "numa+balancing0": "numa",
    "numa+mbind": "numa",
    "fork+dontfork": "fork",
    "spawn": "fork",
    "python-subprocess": "python-preexec",
    "free+trim-threshold+mmap-threshold": "free",
    "free+40m+trim-threshold+mmap-max": "free+40m",
}
# What the advice warns against.
NO_REMEDIES = {
    "compact+mlock": "compaction",
    "compact+unevictable0": "compaction",
    "khugepaged+thp-madvise+huge-late": "khugepaged",
}


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    return scenarios.run_guest(
        tmp_path_factory.mktemp("sweep"),
        part("scenarios", [*TRUTHS, *IDLE]),
        part("remedies", [*REMEDIES, *NO_REMEDIES]),
        part("invalidations", ["python-fork"]),
        timeout=7200,
    )


def causes(guest, run, scenario):
    report, _ = guest.report(run, scenario)
    return {total["cause"] for process in report["processes"] for total in process["causes"]}


@pytest.mark.parametrize("scenario", TRUTHS)
def test_it_gets_its_true_cause_and_culprit(guest, scenario):
    scenarios.check_proven(guest, "proven", scenario)


@pytest.mark.parametrize("scenario", TRUTHS)
def test_without_probes_it_gets_no_wrong_cause(guest, scenario):
    scenarios.check_no_wrong_guess(guest, scenario)


@pytest.mark.parametrize("scenario", IDLE)
def test_an_idle_job_gets_none(guest, scenario):
    scenarios.check_idle(guest, scenario)


@pytest.mark.parametrize(("remedied", "scenario"), REMEDIES.items())
def test_diff_shows_the_finding_gone(guest, remedied, scenario):
    pids = "--pid", guest.pid("proven", scenario), "--pid", guest.pid("remedied", remedied)
    done = cli("diff", "--json", *pids, guest.path("proven"), guest.path("remedied"))
    fates = json.loads(done.stdout)
    assert fates["gone"] == fates["before"]["findings"]
    assert fates["after"]["findings"] == []
    # How often the kernel acts varies, and in some runs it is too seldom for a finding.
    assert TRUTHS[scenario].cause in causes(guest, "proven", scenario)
    assert TRUTHS[scenario].cause not in causes(guest, "remedied", remedied)


@pytest.mark.parametrize(("scenario", "cause"), NO_REMEDIES.items())
def test_what_the_advice_warns_against_does_not_help(guest, scenario, cause):
    report, _ = guest.report("remedied", scenario)
    assert report["processes"][0]["causes"][0]["cause"] == cause


def test_invalidations_show_what_kept_a_stall_going(guest):
    report = scenarios.check_proven(guest, "invalidations", "python-fork")
    assert "What kept it stopped: the driver's own work" in report["findings"][0]["evidence"]
