import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tracer
from support import KFD_TRACER, ROOT, cli, in_vm, need_program
from support.fleet import events_in, log_lines, running_cli, wait_until, without_module
from tracer import records
from tracer.cli.options.output import expand_name
from tracer.text import plural

RANKS = ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"]


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({}, "0"),
        ({"SLURM_PROCID": "3"}, "3"),
        ({"SLURM_PROCID": "3", "OMPI_COMM_WORLD_RANK": "12"}, "12"),
        ({"SLURM_PROCID": "3", "RANK": "25"}, "25"),
        ({"SLURM_PROCID": "3", "RANK": "../x"}, "3"),
    ],
)
def test_the_rank_is_the_innermost_launchers(monkeypatch, variables, rank):
    for name in RANKS:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert expand_name("%r.%p.%%r.100%.a%20") == f"{rank}.{os.getpid()}.%r.100%.a%20"


def test_a_host_name_cannot_leave_the_folder(monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(["", "../a\nb", "", "", ""]))
    assert expand_name("%h") == "_._a_b"


def test_record_names_its_file_by_host_rank_and_pid(tmp_path):
    command = "record", "-q", "-o", "run.%h.%r.%p.msgpack", "--", "true"
    with running_cli(*command, cwd=tmp_path, env=os.environ | {"RANK": "5"}) as process:
        assert process.wait() == 0
    assert os.listdir(tmp_path) == [f"run.{expand_name('%h')}.5.{process.pid}.msgpack"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("-o a.%j", 2, "%j in a.%j stands for nothing"),
        ("--max-size 1G", 2, "goes with --dir"),
        ("--dir d --max-size 2", 2, "at least 64 KiB"),
        ("--dir file", 1, "it is a file: give a folder"),
        ("--dir /proc/nowhere", 1, "cannot record in /proc/nowhere"),
        ("--metrics 70000", 2, "not a port or a textfile"),
        ("--metrics no/a.prom --dir d", 1, "a.prom: No such file or directory"),
    ],
)
def test_a_mistake_gets_one_line_before_the_job_starts(tmp_path, arguments, status, words):
    (tmp_path / "file").touch()
    done = cli("record", *arguments.split(), "--", "touch", "ran", status=status, cwd=tmp_path)
    assert words in done.stderr.splitlines()[-1]
    assert os.listdir(tmp_path) == ["file"]


def test_an_unwritable_folder_is_one_message(tmp_path):
    tmp_path.chmod(0o555)
    humbled = [] if os.geteuid() else [need_program("setpriv"), "--bounding-set=-dac_override"]
    command = [*humbled, KFD_TRACER, "record", "--from", "-", "--dir", tmp_path]
    done = subprocess.run(command, input=log_lines(0, 1), capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"cannot record in {tmp_path}: Permission denied; check its permissions" in line


def test_it_will_not_record_over_its_own_input(tmp_path):
    assert "another folder" in cli("record", "--from", tmp_path, "--dir", tmp_path, status=2).stderr


def test_a_missing_extra_says_how_to_install_it(tmp_path):
    environment = without_module(tmp_path, "prometheus_client")
    done = cli("record", "--metrics", tmp_path / "a.prom", status=1, env=environment)
    assert "pip install '.[prometheus]'" in done.stderr


def test_after_kill_9_every_finished_frame_is_there_and_a_new_file_follows(tmp_path):
    def stalls():
        with tracer.read(tmp_path) as recording:
            return [stall.time_ns // 10**7 for stall in recording.records(records.Stall)]

    def has_written(count):
        try:
            return len(stalls()) == count
        except tracer.InputError:
            return False

    for run in range(2):
        with running_cli("record", "--from", "-", "--dir", tmp_path, stdin=subprocess.PIPE) as one:
            one.stdin.write(log_lines(100 * run, 100))
            one.stdin.flush()
            wait_until(lambda run=run: has_written(100 * (run + 1)))
    first, second = sorted(tmp_path.iterdir())
    with first.open("ab") as torn:
        torn.write(second.read_bytes()[:40])
    cli("record", "--from", "-", "--dir", tmp_path, input=log_lines(200, 100))
    assert stalls() == list(range(300))
    assert cli("report", tmp_path).stderr.count("cut short") == 2


def test_the_job_outlives_a_killed_recorder(tmp_path):
    job = "echo started; read line; echo $line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running_cli("record", "--dir", tmp_path, "--", "sh", "-c", job, **pipes) as process:
        assert process.stdout.readline() == "started\n"
        process.kill()
        process.wait()
        assert process.communicate("alive\n")[0] == "alive\n"


@pytest.fixture(scope="module")
def vm(tmp_path_factory):
    """The findings of in_vm.py: one boot of the real driver code, with a disk that fills."""
    share = tmp_path_factory.mktemp("vm")
    unit = (ROOT / "examples" / "monitoring" / "kfd-tracer.service").read_text()
    settings = dict(re.findall(r"^(\w+)=(.*)", unit, re.MULTILINE))
    (share / "unit.json").write_text(json.dumps(settings))
    shutil.copy(Path(__file__).with_name("in_vm.py"), share)
    in_vm(sys.executable, "in_vm.py", KFD_TRACER, share=share)
    return share, json.loads((share / "findings.json").read_text())


def test_the_units_command_and_capabilities_see_cheap_events_of_other_users(vm):
    share, findings = vm
    assert (findings["service"]["status"], findings["service"]["stderr"]) == (0, "")
    kinds = {record.kind for record in events_in(share / "service")}
    assert {"queue_evict", "queue_restore", "reset_start", "vm_fault", "throttle"} <= kinds
    assert not kinds & {"fault_start", "migrate_start", "unmap"}
    page = findings["service"]["metrics"]
    assert re.search(r'kfd_stalls_total\{gpu_id="53912",host=".*",job_id="77"\} 1\.0', page)
    assert re.search(r'kfd_resets_total\{gpu_id="10006",host=".*"\} 0\.0', page)
    assert "kfd_page_faults_total" not in page


def test_a_full_disk_is_one_message_and_exact_loss_and_the_job_runs_on(vm):
    share, findings = vm
    run = findings["full"]
    assert (run["status"], run["stderr"].count("No space left on device")) == (0, 1)
    found = events_in(share / "full")
    written = [record.sequence for record in found if isinstance(record, records.ResetStart)]
    assert written == sorted(set(written))
    assert (written[0], written[-1]) == (1, run["resets"])
    (lost,) = (r for r in found if isinstance(r, records.Lost) and r.where == "file")
    assert 0 < run["resets"] - len(written) <= lost.count
    assert f"{plural(lost.count, 'record')} could not be written" in run["stderr"]


def test_a_disk_that_stays_full_keeps_whole_frames_and_accounts_for_the_rest(vm):
    share, findings = vm
    run = findings["stays_full"]
    assert (run["status"], run["stderr"].count("No space left on device")) == (1, 1)
    lost = int(re.search(r"([\d,]+) records? could not", run["stderr"])[1].replace(",", ""))
    kept = events_in(share / "stays_full")
    assert 0 < lost == run["lines"] - len(kept) < run["lines"]
