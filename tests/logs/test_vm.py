"""The real dmesg and the real journal, in each of their formats, on a real kernel's log."""

import json
import os
import shutil
import subprocess
import sys

from support import TESTS, in_vm, need
from support import kernel_logs as k

OUTPUTS = (
    *("short", "short-precise", "short-iso", "short-iso-precise", "short-full", "short-unix"),
    *("short-monotonic", "with-unit", "cat", "json"),
)
JOURNALCTL = {output: ["-k", "-o", output] for output in OUTPUTS} | {
    "reversed": ["-k", "-r"],
    "whole": [],
}
STORY = [
    ("vm-fault", 4242, k.ADDRESS, "job", None),
    ("scheduler-hang", None, None, "driver", True),
    ("gpu-reset", None, None, "driver", True),
]


def test_every_real_spelling_gives_the_story(open_folder):
    need(os.path.exists("/lib/systemd/systemd-journald"), "systemd is not installed")
    (open_folder / "story.json").write_text(json.dumps(k.crash()))
    shutil.copy(TESTS / "logs" / "guest.py", open_folder)
    in_vm(sys.executable, "guest.py", share=open_folder)
    for name, options in JOURNALCTL.items():  # out here, where it is not emulated
        with open(open_folder / f"journal-{name}.txt", "wb") as file:
            subprocess.run(["journalctl", "-D", open_folder, *options], stdout=file, check=True)

    release = (open_folder / "release").read_text()
    logs = sorted(open_folder.glob("*.txt"))
    assert len(logs) == 21
    for path in [*logs, open_folder / "live.msgpack"]:
        report = k.report_on_files(path)
        *crash, kill = report.incidents
        found = [(i.id, i.pid, i.address, i.suspect, i.recovered) for i in crash]
        assert found == STORY, path.name
        assert (kill.id, kill.name) == ("oom-kill", "dd"), path.name
        assert [host.versions.kernel for host in report.hosts] == [release], path.name

    # Beside the recording of the same lines, each is still one incident.
    for name in "journal-short-iso.txt", "journal-json.txt", "journal-short.txt", "dmesg-plain.txt":
        merged = k.report_on_files(open_folder / "live.msgpack", open_folder / name)
        assert [incident.count for incident in merged.incidents] == [1, 1, 1, 1], name
        assert len(merged.hosts) == 1, name

    before, after = json.loads((open_folder / "doctor.json").read_text())
    assert before["status"] == "ok"
    assert "4 incidents since boot (1 vm-fault, 1 scheduler-hang, 1 gpu-reset" in after["detail"]
    assert "kfd-tracer report" in after["remedy"]
