"""The real PyTorch's trace lands on a real recording's clock. `nox -s frameworks` runs this."""

import os
from pathlib import Path

import pytest

import tracer
from support import cli, need
from tracer import records

PYTHON = os.environ.get("KFD_TRACER_TORCH_PYTHON")


@pytest.mark.parametrize("name", ["torch.json", "torch.json.gz"])
def test_its_steps_are_where_the_job_says(tmp_path, name):
    need(PYTHON, "set KFD_TRACER_TORCH_PYTHON to a Python that has torch")
    files = tmp_path / "trace.msgpack", tmp_path / name
    job = PYTHON, Path(__file__).with_name("training.py"), files[1]
    slept_at_ns = int(cli("record", "-o", files[0], "--", *job, timeout=500).stdout)

    with tracer.read(*files) as recording:
        pid, boot_id = recording.header.pid, recording.header.boot_id
        batches = list(recording.batches())
        assert recording.problems == []
    assert {batch.header.boot_id for batch in batches} == {boot_id}
    marks = [mark for batch in batches for mark in batch.records(records.Mark)]
    assert {mark.pid for mark in marks} == {pid}
    steps = [mark for mark in marks if mark.name == "ProfilerStep"]
    assert [mark.values["number"] for mark in steps] == [1, 2, 3, 4, 5]
    (wait,) = (mark for mark in marks if mark.name == "wait for data")
    # The job read the boot clock just inside that range, and then slept for a second in it.
    slack_ns = 10**7
    assert wait.time_ns - slack_ns < slept_at_ns
    assert slept_at_ns + 10**9 < wait.time_ns + wait.duration_ns + slack_ns
    assert "ProfilerStep 3" in " ".join(cli("report", *files).stdout.split())
