"""100 million events through the installed `record`, watching its memory and descriptors."""

import os
import subprocess
import time

import tracer
from benchmarks import events
from benchmarks.harness import KFD_TRACER
from support import standin
from tracer.kfd.lines import TIMED_COLUMNS

RATE, EACH = 1_000_000, 5_000_000


def run(bench):
    gpus = standin.StandIn(bench.scratch / "driver", standin.build(bench.scratch), gpus=8)
    count, rounds = (EACH // 50, 4) if bench.quick else (EACH, 20)
    produce = list(map(str, [events.producer(), count, 8, gpus.folder, 8192, RATE, 1]))
    command = [KFD_TRACER, "record", "--quiet", "--realtime", "-o", "soak.msgpack.zst"]
    accepted, memory, fds = 0, [], []
    with subprocess.Popen(command, env=gpus.env) as record:
        gpus.wait_for_reader()
        for _ in range(rounds):
            accepted += int(subprocess.check_output(produce).split()[0])
            time.sleep(0.3)
            with open(f"/proc/{record.pid}/statm") as statm:
                memory.append(int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)
            fds.append(len(os.listdir(f"/proc/{record.pid}/fd")))
        record.terminate()
    written = 0
    with tracer.read("soak.msgpack.zst") as recording:
        for batch in recording.batches(spans=False):
            written += sum(map(batch.count, TIMED_COLUMNS))
            written += sum(lost.count or 0 for lost in batch.records(tracer.records.Lost))
    name = f"Of {count * rounds:,} events: written or counted as lost, beside those queued"
    bench.row(name, f"{written:,}", f"{accepted:,}", "equal", written == accepted)
    half = rounds // 2
    bench.ratio(
        "Memory, second half beside first", memory[half:], memory[:half], "MB", at_most=1.05
    )
    bench.limit("Open descriptors", fds, "")
