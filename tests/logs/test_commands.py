"""The installed command on a kernel log, and incidents in every view."""

import json

import pytest

from support import cli, json_lines
from support import kernel_logs as k
from support.recordings import write

FAULT = "a shader of python (4242) wrote to 0x7f3a00100000, which is not writable"
JOURNAL = k.journal_iso(k.crash() + k.ring_timeout(3600))


@pytest.fixture(params=["a log", "a recording"])
def crash(request, tmp_path):
    if request.param == "a log":
        return k.save(tmp_path, JOURNAL)
    records = k.recorded(k.crash() + k.ring_timeout(3600))
    return write(tmp_path / "trace.msgpack", records, k.live_header(), end_ns=3700 * k.S)


def words(text):
    return " ".join(text.split())


def test_the_journal_through_a_pipe_says_what_happened():
    said = words(cli("report", "-", input=JOURNAL).stdout)
    assert FAULT in said
    assert said.count("2027-01-15") >= 4  # every incident has its date
    assert "\\t" not in said
    for part in k.PCI, "was reset, and recovered", "AMD_SERIALIZE_KERNEL", "amdgpu.lockup_timeout":
        assert part in said


def test_a_healthy_log_passes_and_a_crash_fails_the_guard(crash):
    healthy = k.dmesg(k.driver(0, "SMU is initialized successfully!"))
    done = cli("report", "-", "--fail-if", "vm-faults>0", input=healthy)
    assert "Nothing is wrong in this kernel log" in words(done.stdout)
    cli("report", crash, "--fail-if", "vm-faults>0", status=3)


def test_around_takes_an_incident_from_the_log(crash):
    report = json.loads(cli("report", crash, "--around", "ring-timeout", "--json").stdout)
    assert [each["id"] for each in report["incidents"]] == ["ring-timeout"]


def test_tail_and_the_page_show_incidents(crash, tmp_path):
    assert cli("tail", "--from", crash).stdout.count(FAULT) == 1
    cli("report", crash, "--html", tmp_path / "page.html")
    assert FAULT in (tmp_path / "page.html").read_text()


def test_a_log_exports_as_its_lines(tmp_path):
    records = json_lines(cli("export", k.save(tmp_path, JOURNAL), "--format", "jsonl").stdout)
    texts = [record["text"] for record in records if record["kind"] == "kernel_log"]
    assert texts == [text for _, text in k.crash() + k.ring_timeout(3600)]


def test_a_report_to_share_asks_for_the_versions_that_the_log_lacks():
    assert "add the output of `uname -r`" in cli("report", "-", "--share", input=JOURNAL).stdout
