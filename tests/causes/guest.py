"""Run in the guest of tests/rigs/scenarios: guest.py PART[=SCENARIO,...]...

Each part leaves recordings in the current folder, and what else it saw in PART.json. Starting
Python takes many seconds under emulation, so only `scenarios` and `remedies` start the command
afresh. The other parts fork this process and call its entry point.
"""

import contextlib
import ctypes
import json
import os
import signal
import struct
import subprocess
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import attrs

import tracer.cli
import tracer.cli.record
import tracer.sources.causes_reader
from tracer.doctor import causes as doctor
from tracer.perf.probes import attach, driver_loss
from tracer.perf.probes.probe_set import ProbeSet

TESTS = Path(__file__).resolve().parent.parent
SCENARIO = str(TESTS / "rigs/scenarios/scenario")
KFD_TRACER = str(Path(sys.executable).with_name("kfd-tracer"))
KPROBE_EVENTS = Path("/sys/kernel/tracing/kprobe_events")
KPROBES = Path("/sys/kernel/debug/kprobes/list")
LOCKDOWN = Path("/sys/kernel/security/lockdown")
NOBODY = 65534
CAPABILITIES = {
    "DAC_READ_SEARCH": 2,
    "SYS_PTRACE": 19,
    "SYS_ADMIN": 21,
    "SYSLOG": 34,
    "PERFMON": 38,
}
NEW_USERS, NEW_PIDS, KEEP_CAPABILITIES = 0x10000000, 0x20000000, 8
LIBC = ctypes.CDLL(None)


def fork(function):
    """Start a child that calls a function, and exits with its status."""
    sys.stdout.flush()
    if child := os.fork():
        return child
    status = 1
    try:
        status = function() or 0
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(status)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def start(name, *arguments, before=lambda: None):
    """Start kfd-tracer, with its output in NAME.out and NAME.err."""

    def run():
        for fd, suffix in (1, "out"), (2, "err"):
            os.dup2(os.open(f"{name}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), fd)
        before()
        sys.argv = [KFD_TRACER, *arguments]
        return tracer.cli.main()

    return fork(run)


def record(name, *arguments):
    status = wait(start(name, "record", "--force", "-o", f"{name}.msgpack", *arguments))
    return {"status": status, "stderr": Path(f"{name}.err").read_text()}


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def become_nobody(*capabilities):
    LIBC.prctl(KEEP_CAPABILITIES, 1, 0, 0, 0)
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    high, low = divmod(sum(1 << CAPABILITIES[name] for name in capabilities), 1 << 32)
    sets = struct.pack("6I", low, low, 0, high, high, 0)
    assert LIBC.capset(struct.pack("Ii", 0x20080522, 0), sets) == 0


@contextlib.contextmanager
def sysctl(name, value):
    path = Path("/proc/sys/kernel", name)
    usual = path.read_text()
    path.write_text(str(value))
    yield
    path.write_text(usual)


def examined(before=lambda: None):
    """What doctor says of the probes, in a child that has first done something."""

    def examine():
        before()
        if child := os.fork():  # only a child is in a new pid namespace
            return wait(child)
        os.write(theirs, json.dumps(attrs.asdict(doctor.check())).encode())

    ours, theirs = os.pipe()
    assert wait(fork(examine)) == 0
    return json.loads(os.read(ours, 65536))


def scenarios(*names):
    """Record some scenarios with the probes and, at the same time, without."""
    record = [KFD_TRACER, "record", "--force", "--quiet", "-o"]
    guessed = [*record, "guessed.msgpack", "--no-causes", "--"]
    with open("proven.out", "w") as output:
        command = [*record, "proven.msgpack", "--", *guessed, SCENARIO, *names]
        subprocess.run(command, stdout=output, check=True)


def remedies(*names):
    with open("remedied.out", "w") as output:
        command = [KFD_TRACER, "record", "--force", "--quiet", "-o", "remedied.msgpack", "--"]
        subprocess.run([*command, SCENARIO, *names], stdout=output, check=True)


def loss():
    bursts = "burst 5000\nburst 300 unmap gpu=1\nburst 200 rescheduled\nburst 3 thermal"
    script = f"echo '{bursts}' >/dev/kfd-inject"
    return record("loss", "--user", "nobody", "--", "sh", "-c", script)


def many_cpus(*names):
    """Record as on a machine with so many CPUs that they share one definition of each probe."""
    script = f"cat {KPROBE_EVENTS} >during; {SCENARIO} $@; echo burst 5000 >/dev/kfd-inject"
    with mock.patch.object(attach, "MAX_UNSHARED_CPUS", 1):
        seen = record("many_cpus", "--", "sh", "-c", script, "sh", *names)
    return seen | {"during": Path("during").read_text(), "after": KPROBE_EVENTS.read_text()}


def invalidations(*names):
    KPROBE_EVENTS.write_text("p:other/theirs do_madvise\n")
    killed = start(
        "killed", "record", "--invalidations", "--all", "--force", "-o", "/dev/shm/killed"
    )
    wait_until(lambda: "svm_range" in KPROBE_EVENTS.read_text())
    os.kill(killed, signal.SIGKILL)
    wait(killed)
    seen = {"after_kill": KPROBE_EVENTS.read_text()}
    seen |= record("invalidations", "--invalidations", "--", SCENARIO, *names)
    seen["after_exit"] = KPROBE_EVENTS.read_text()
    KPROBE_EVENTS.write_text("")
    return seen | {"kprobes": KPROBES.read_text()}


def service(*names):
    """The flight recorder, as an ordinary user with the capabilities of the systemd unit."""
    unit = (TESTS.parent / "examples/monitoring/kfd-tracer.service").read_text()
    line = next(line for line in unit.splitlines() if line.startswith("AmbientCapabilities="))
    capabilities = line.partition("=")[2].replace("CAP_", "").split()
    arguments = "record", "--all", "--dir", "/dev/shm/flight"
    recorder = start("service", *arguments, before=lambda: become_nobody(*capabilities))
    wait_until(
        lambda: any(path.stat().st_size for path in Path("/dev/shm/flight").glob("*.msgpack*"))
    )
    with open("flight.out", "w") as output:
        subprocess.run([SCENARIO, *names], stdout=output, check=True)
    os.kill(recorder, signal.SIGTERM)
    status = wait(recorder)
    subprocess.run("cp -r /dev/shm/flight . && chmod -R a+rX flight", shell=True, check=True)
    return {"status": status, "stderr": Path("service.err").read_text()}


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def cost(rounds, idle_seconds):
    """A recorder's CPU while nothing happens, and a job's time, with the probes and without."""
    seen = {}
    subprocess.run([SCENARIO, "madvise"], check=True)  # so that its files are cached
    for side, options in ("probes", []), ("none", ["--no-causes"]):
        path = Path(f"/dev/shm/{side}.msgpack")
        recorder = start(side, "record", "--all", "-o", str(path), *options)
        wait_until(lambda path=path: path.exists() and path.stat().st_size)
        time.sleep(2)
        seen[side] = {"idle": [], "job": []}
        for _ in range(int(rounds)):
            before = cpu_seconds(recorder)
            time.sleep(int(idle_seconds))
            seen[side]["idle"].append(100 * (cpu_seconds(recorder) - before) / int(idle_seconds))
        for _ in range(int(rounds)):
            began = time.monotonic()
            subprocess.run([os.environ["WORKLOAD"], "madvise"], check=True)
            seen[side]["job"].append(time.monotonic() - began)
        os.kill(recorder, signal.SIGTERM)
        assert wait(recorder) == 0
        causes = sum(record.kind == "stall_cause" for record in tracer.read(path))
        assert (causes > 0) == (side == "probes")
    return seen


def attached():
    with contextlib.closing(ProbeSet(invalidations=True)) as probes:
        wanted = driver_loss.functions_to_count(["fault_start", "queue_evict"])
        probes.count_calls(wanted)
        return {"probes": probes.attached, "kprobes": KPROBES.read_text()}


def refusals():
    seen = {"root": examined(), "paranoid 3": examined(lambda: become_nobody("PERFMON"))}
    with sysctl("perf_event_paranoid", 2):
        seen["paranoid 2"] = examined(become_nobody)
        seen["no syslog"] = examined(lambda: become_nobody("PERFMON"))
    with sysctl("perf_event_paranoid", -1):
        seen["paranoid -1"] = examined(become_nobody)
    with sysctl("kptr_restrict", 2):
        seen["kptr_restrict"] = examined()
    seen["user namespace"] = examined(lambda: LIBC.unshare(NEW_USERS))
    seen["pid namespace"] = examined(lambda: LIBC.unshare(NEW_PIDS))
    arguments = "record", "--invalidations", "-o", "/dev/shm/refused", "--", "echo", "ran"
    status = wait(start("refused", *arguments, before=become_nobody))
    said = [Path(f"refused.{suffix}").read_text() for suffix in ("out", "err")]
    return seen | {"invalidations": [status, *said]}


def lockdown(*names):
    """This cannot be undone, so it comes last."""
    LOCKDOWN.write_text("integrity")
    seen = {"integrity": examined()}
    LOCKDOWN.write_text("confidentiality")
    return seen | record("lockdown", "--", SCENARIO, *names)


if __name__ == "__main__":
    assert os.path.exists("/dev/kfd-memory"), "this is only for the VM rig"
    for kind, folder in ("tracefs", "tracing"), ("debugfs", "debug"), ("securityfs", "security"):
        if not os.path.ismount(f"/sys/kernel/{folder}"):
            subprocess.run(["mount", "-t", kind, "nodev", f"/sys/kernel/{folder}"], check=True)
    for word in sys.argv[1:]:
        part, _, names = word.partition("=")
        began = time.monotonic()
        seen = globals()[part](*filter(None, names.split(",")))
        Path(f"{part}.json").write_text(json.dumps(seen))
        print(f"{part}: {time.monotonic() - began:.0f} s", flush=True)
