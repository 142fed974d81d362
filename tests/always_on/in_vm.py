"""Run as root in the VM rig by test_command.py, in a shared folder. It fills a disk there."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KFD_TRACER = sys.argv[1]
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def inject(*lines):
    for line in lines:
        Path("/dev/kfd-inject").write_text(line + "\n")


def wait_until(condition):
    while not condition():  # the rig has a time limit
        time.sleep(0.3)


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*"))


def small_disk(path, size):
    os.mkdir(path)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", path], check=True)


def keep(folder, name):
    shutil.copytree(folder, name, copy_function=shutil.copyfile)
    os.chmod(name, 0o777)


def metrics():
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", 9471)) as client:
        client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        return client.makefile().read()
    return ""


def service():
    """What systemd would run, as an ordinary user with the unit's capabilities."""
    unit = json.loads(Path("unit.json").read_text())
    name, _, options = unit["Environment"].strip('"').partition("=")
    words = unit["ExecStart"].replace(f"${name}", options).replace("/var/lib/", "/dev/shm/").split()
    caps = unit["AmbientCapabilities"].lower().replace("cap_", "+").replace(" ", ",")
    launcher = [*NOBODY, f"--inh-caps={caps}", f"--ambient-caps={caps}", "--no-new-privs"]
    job = subprocess.Popen(["sleep", "600"], env={"SLURM_JOB_ID": "77"})
    recorder = subprocess.Popen([*launcher, KFD_TRACER, *words[1:]], text=True, **PIPES)
    wait_until(lambda: "kfd_tracer_up" in metrics() or recorder.poll() is not None)
    events = ["fault_start", "migrate_start", "unmap", "evict", "restore", "vmfault"]
    inject(*(f"{event} pid={job.pid}" for event in events), "thermal mask=1", "pre_reset")
    ready = ['job_id="77"} 1.0', 'kfd_resets_total{gpu_id="53912"']
    wait_until(lambda: all(words in metrics() for words in ready) or recorder.poll() is not None)
    page = metrics()
    recorder.terminate()
    stderr = recorder.communicate()[1]
    job.kill()
    keep("/dev/shm/kfd-tracer", "service")
    return {"status": recorder.returncode, "stderr": stderr, "metrics": page}


def full():
    """Somebody else fills the disk while a job runs, and later frees it."""
    small_disk("/dev/shm/full", "256k")
    folder, said = "/dev/shm/full/flight", Path("/dev/shm/said")
    with said.open("w") as stderr:
        command = [KFD_TRACER, "record", "--dir", folder, "--", "head", "-1"]
        recorder = subprocess.Popen(command, text=True, **PIPES | {"stderr": stderr})
    wait_until(lambda: size_of(folder))
    size = size_of(folder)
    inject("pre_reset gpu=1")
    wait_until(lambda: size_of(folder) > size)
    with contextlib.suppress(OSError):
        Path("/dev/shm/full/filler").write_bytes(bytes(1 << 20))
    resets = 1
    while "No space" not in said.read_text() or resets % 10:
        inject("pre_reset gpu=1")
        resets += 1
        time.sleep(0.1)
    os.unlink("/dev/shm/full/filler")
    inject("pre_reset gpu=1")
    assert recorder.communicate("alive\n")[0] == "alive\n"
    keep(folder, "full")
    return {"status": recorder.returncode, "stderr": said.read_text(), "resets": resets + 1}


def stays_full():
    small_disk("/dev/shm/small", "16k")
    lines = [f"7 {n} -7 @{hash((n, n)) % 2**40:x}(d298) R\n" for n in range(10_000)]
    command = [KFD_TRACER, "record", "--from", "-", "--dir", "/dev/shm/small", "--max-size", "256K"]
    done = subprocess.run(command, input="".join(lines), capture_output=True, text=True)
    keep("/dev/shm/small", "stays_full")
    return {"status": done.returncode, "stderr": done.stderr, "lines": len(lines)}


if __name__ == "__main__":
    assert os.path.exists("/dev/kfd-inject"), "this is only for the VM rig"
    with ThreadPoolExecutor() as pool:
        aside = pool.submit(stays_full)
        findings = {"service": service(), "full": full(), "stays_full": aside.result()}
    Path("findings.json").write_text(json.dumps(findings))
