"""Finding one crash in a long journal, beside grep, and refusing a file that is no log."""

import json
import os

from benchmarks.harness import KFD_TRACER, measure
from support import kernel_logs

# A constructed hour of a busy node's journal. One line in 200 is the driver's, and means no harm.
OTHERS = (
    "systemd[1]: Started session-{n}.scope - Session {n} of User alice.",
    "sshd[{n}]: Accepted publickey for alice from 10.1.2.3 port {n} ssh2: ED25519 SHA256:abcdef",
    'kernel: audit: type=1400 audit(1800000000.{n}:77): apparmor="ALLOWED" operation="open"',
    "slurmd[812]: launch task StepId={n}.0 request from UID:1000 GID:1000 HOST:10.1.2.4 PORT:-1",
    "kernel: [UFW BLOCK] IN=eth0 OUT= SRC=10.9.8.7 DST=10.1.2.3 LEN=40 TTL=244 ID={n} PROTO=TCP",
)
DRIVER = "kernel: amdgpu 0000:0a:00.0: amdgpu: ring comp_1.0.0 uses VM inv eng 1 on hub 0"


def journal(path, size_bytes):
    lines = (DRIVER if n % 200 == 0 else OTHERS[n % len(OTHERS)] for n in range(10_000))
    block = "".join(f"Jan 15 07:59:00 node1 {line.format(n=n)}\n" for n, line in enumerate(lines))
    with open(path, "w") as file:
        for _ in range(size_bytes // len(block)):
            file.write(block)
        file.write(kernel_logs.journal(kernel_logs.crash()))
    return path


def report(path):
    usage = measure([KFD_TRACER, "report", path, "--json"])
    found = [incident["id"] for incident in json.loads(usage.stdout)["incidents"]]
    assert found == ["vm-fault", "scheduler-hang", "gpu-reset"], found
    return usage


def refuse(path):
    return measure(["sh", "-c", '! "$0" report "$1" 2>/dev/null', KFD_TRACER, path])


def run(bench):
    megabytes = 20 if bench.quick else 500
    long = journal(bench.scratch / "journal", megabytes * 10**6)
    short = journal(bench.scratch / "tenth", megabytes * 10**5)
    ours, grep, tenth = bench.alternate(
        lambda: report(long),
        lambda: measure(["grep", "-c", "amdgpu", long], env=os.environ | {"LC_ALL": "C"}),
        lambda: report(short),
    )
    bench.ratio(
        f"`report` on a {megabytes} MB journal, CPU, beside `grep -c amdgpu`",
        [usage.cpu_s for usage in ours],
        [usage.cpu_s for usage in grep],
        "s",
        at_most=50,
    )
    bench.ratio(
        "Its peak memory, beside that for a tenth of it",
        [usage.peak_mb for usage in ours],
        [usage.peak_mb for usage in tenth],
        "MB",
        at_most=1.25,
    )
    blank, one_line = bench.scratch / "blank", bench.scratch / "one-line"
    blank.write_text("\n" * 2**20)
    one_line.write_text("hello\n")
    ours, least = bench.alternate(lambda: refuse(blank), lambda: refuse(one_line))
    bench.ratio(
        "Refusing a MiB of blank lines, CPU, beside refusing one line",
        [usage.cpu_s for usage in ours],
        [usage.cpu_s for usage in least],
        "s",
        at_most=1.5,
    )
