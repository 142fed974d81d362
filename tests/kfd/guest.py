"""Runs in the VM rig: many traces of injected events, whose files test_vm.py then checks.

guest.py        make the traces, in the current folder
guest.py job    be the job that has every event
"""

import json
import os
import signal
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
    wait(child := os.posix_spawnp("sh", ["sh", "-c", injecting("unmap addr=77")], os.environ))
    devices = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    facts = {"pid": os.getpid(), "child": child, "events": done, "descriptors": devices}
    Path("every.json").write_text(json.dumps(facts))


def injecting(*lines):
    return "".join(f"echo {line} >/dev/kfd-inject; " for line in lines)


# A storm that nobody can read, since the tracer is stopped, with a stall and a reset inside it.
OVERFLOW = (
    "kill -STOP $PPID; sleep 0.5; "
    + injecting("burst 1000 fault_start size=1", "evict trigger=1", "restore", "pre_reset")
    + "kill -CONT $PPID"
)
STORM = injecting("burst 2000 fault_start addr=0 size=1 gap_us=500", "evict gpu=1")
ATTACHED = "read go; " + injecting("evict trigger=2", "evict pid=1", "restore", "thermal mask=16")


def record(name, *arguments):
    """A fork of this process, since importing takes ten seconds here. Returns its pid."""
    from tracer import cli

    if pid := os.fork():
        return pid
    os.dup2(os.open(f"{name}.err", os.O_WRONLY | os.O_CREAT, 0o644), 2)
    sys.argv[1:] = ["record", "-q", "-o", f"{name}.msgpack", *arguments]
    try:
        cli.main()
    except SystemExit as done:
        os._exit(done.code)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main():
    import importlib
    import subprocess

    job = ["-o", "every_event.msgpack", "--", sys.executable, "-IS", "guest.py", "job"]
    with open("every_event.err", "w") as errors:
        installed = subprocess.Popen([KFD_TRACER, "record", "-q", *job], stderr=errors)
    for name in "cli.record", "cli.tracing", "sinks.file", "sources.kfd", "sources.host":
        importlib.import_module(f"tracer.{name}")
    statuses = {"every_event": installed.wait()}
    statuses["overflow"] = wait(record("overflow", "--", "sh", "-c", OVERFLOW))
    statuses["storm"] = wait(record("storm", "--realtime", "--", "sh", "-c", STORM))
    target = subprocess.Popen(["sh", "-c", ATTACHED], stdin=subprocess.PIPE)
    by_pid, everything = record("pid", "--pid", str(target.pid)), record("all", "--all")
    wait_for("pid.msgpack")
    wait_for("all.msgpack")
    inject(f"evict pid={everything} trigger=3")
    target.communicate(b"\n")
    statuses["pid"] = wait(by_pid)
    os.kill(everything, signal.SIGTERM)
    statuses["all"] = wait(everything)
    Path("done.json").write_text(json.dumps({"statuses": statuses, "target": target.pid}))
    for path in Path().glob("*.msgpack"):
        path.chmod(0o644)


if sys.argv[1:] == ["job"]:
    every_event()
else:
    main()
