"""The `kfd_trace` fixture, in a user's own test run."""

import os
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest

import tracer

TESTS = """
import pytest
import tracer
from tracer.testing import Story

@pytest.mark.kfd_trace(story=Story().stall(0.05).wait(1))
def test_within_the_limit(kfd_trace):
    kfd_trace.fail_if("stalled>100ms", "resets>0")
    kfd_trace.fail_if("stalls>1")
    assert kfd_trace.report().processes[0].stalled_ns == 50_000_000

@pytest.mark.kfd_trace(story=Story().stall(1.5))
def test_over_the_limit(kfd_trace):
    kfd_trace.fail_if("stalled>100ms")

def test_the_machine(kfd_trace):
    kfd_trace.fail_if("stalled>100ms")

@pytest.mark.kfd_trace(sources=[tracer.sources.Kfd(kinds=[tracer.records.Stall])])
def test_what_was_not_asked_for(kfd_trace):
    kfd_trace.fail_if("migrated>1MiB")
"""


def outcomes(folder, env):
    """Run the user's tests, and return each one's outcome and message."""
    (folder / "test_job.py").write_text(TESTS)
    options = ["--strict-markers", "--junitxml=results.xml", f"--basetemp={folder / 'tmp'}"]
    subprocess.run([sys.executable, "-m", "pytest", *options], cwd=folder, env=env)
    found = {}
    for case in ET.parse(folder / "results.xml").iter("testcase"):
        problem = next(iter(case), None)
        outcome = ("passed", "") if problem is None else (problem.tag, problem.get("message"))
        found[case.get("name").removeprefix("test_")] = outcome
    return found


def test_with_a_driver(tmp_path, driver):
    found = outcomes(tmp_path, driver.env)
    assert found["within_the_limit"] == found["the_machine"] == ("passed", "")
    outcome, message = found["over_the_limit"]
    assert outcome == "failure"
    assert "1.5 s" in message
    assert "100 ms" in message
    assert "kfd-tracer report " in message
    outcome, message = found["what_was_not_asked_for"]
    assert outcome == "failure"
    assert "migrat" in message


def test_without_a_gpu_the_guard_skips_and_says_why(tmp_path):
    if tracer.list_gpus():
        pytest.skip("this machine has a GPU")
    outcome, message = outcomes(tmp_path, os.environ)["the_machine"]
    assert outcome == "skipped"
    assert "GPU" in message
