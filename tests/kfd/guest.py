"""Runs in the VM rig: many traces of injected events, whose files test_vm.py then checks.

guest.py USER        trace as this user, in the current folder
guest.py job CASE    be the traced job
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

KFD_TRACER = str(Path(sys.executable).with_name("kfd-tracer"))
FORGED_NAME = "x\n3 9 RAS error"


def inject(line):
    began = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    with open("/dev/kfd-inject", "w") as device:
        device.write(line)
    return began, time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def wait_for(path):
    while not (os.path.exists(path) and os.path.getsize(path)):
        time.sleep(0.05)


def every_event():
    """Those of the rig's captures, as this process's own, and no faster than they can be read."""
    done, previous = [], None
    for event in json.loads(Path("script.json").read_text()):
        given = event["arguments"] | dict.fromkeys(["pid", "tid"], os.getpid())
        if event["event"] != previous or previous != "rescheduled":  # which is one for each GPU
            Path("/proc/self/comm").write_text(given.get("comm", "job"))
            words = (
                f"{k}={v}" for k, v in event["arguments"].items() if k not in ("comm", "pid", "tid")
            )
            between = inject(" ".join([event["event"], *words]))
        previous = event["event"]
        done.append(event | {"arguments": given, "boottime_ns_between": between})
    Path("/proc/self/comm").write_text(FORGED_NAME)
    inject("vmfault")
    inject("evict pid=1")
    child = subprocess.Popen(["sh", "-c", "echo unmap addr=77 >/dev/kfd-inject"])
    child.wait()
    devices = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    facts = {"pid": os.getpid(), "child": child.pid, "events": done, "descriptors": devices}
    Path("every.json").write_text(json.dumps(facts))


def overflow():
    """A storm that nobody can read, since the tracer is stopped, with a stall inside it."""
    os.kill(os.getppid(), signal.SIGSTOP)
    time.sleep(0.3)
    for line in "burst 1000 fault_start size=1", "evict trigger=1", "restore", "pre_reset":
        inject(line)
    os.kill(os.getppid(), signal.SIGCONT)


def storm():
    inject("burst 2000 fault_start addr=0 size=1 gap_us=500")
    inject("evict gpu=1")


def attached():
    wait_for("go")
    for line in "evict trigger=2", "evict pid=1", "restore", "thermal mask=16":
        inject(line)


def main(user):
    as_user = {} if user == "root" else {"user": user, "group": "nogroup", "extra_groups": []}
    job = [sys.executable, "-IS", "guest.py", "job"]

    def record(name, *arguments):
        with open(f"{name}.err", "w") as errors:
            command = [KFD_TRACER, "record", "-q", "-o", f"{name}.msgpack", *arguments]
            return subprocess.Popen(command, stderr=errors, **as_user)

    statuses = {
        case: record(case, *options, "--", *job, case).wait()
        for case, options in [("every_event", []), ("overflow", []), ("storm", ["--realtime"])]
    }
    target = subprocess.Popen([*job, "attached"], **as_user)
    by_pid, everything = record("pid", "--pid", str(target.pid)), record("all", "--all")
    wait_for("pid.msgpack")
    wait_for("all.msgpack")
    inject(f"evict pid={everything.pid} trigger=3")
    Path("go").write_text("go")
    target.wait()
    statuses["pid"] = by_pid.wait()
    everything.terminate()
    statuses["all"] = everything.wait()
    Path("done.json").write_text(json.dumps({"statuses": statuses, "target": target.pid}))
    for path in Path().glob("*.msgpack"):
        path.chmod(0o644)


if sys.argv[1] == "job":
    globals()[sys.argv[2]]()
else:
    main(sys.argv[1])
