"""A constructed history of one node, as an always-on recorder would keep it.

Every second has a reading of the host's memory and the driver's counters for two processes. Every
tenth has a stall of one of them, on two GPUs. A new job starts every six hours, and a GPU is reset
half an hour before the end.
"""

import os
import random
from unittest import mock

import numpy as np

from tracer import Batch, End, Gpu, Header, records
from tracer.files import Access
from tracer.recording import folder as folders
from tracer.recording.encoder import Encoder
from tracer.recording.rotation import Rotation
from tracer.records import arrays
from tracer.records.table import Table

S = 10**9
HOUR = 3600 * S
START, UNIX = 1000 * S, 1_772_000_000 * S
GPUS = 53912, 10006
JOB_HOURS = 6
_COUNTERS = ("pgmajfault", "thp_fault_alloc", "numa_hint_faults", "pgscan_kswapd", "pgsteal_kswapd")


def header(host):
    gpus = tuple(Gpu(gpu_id=gpu_id, architecture="gfx90a", has_svm=True) for gpu_id in GPUS)
    return Header(
        trace_id=f"history-of-{host}",
        host=host,
        boot_id=f"boot-of-{host}",
        start_ns=START,
        start_unix_ns=UNIX,
        target="all",
        gpus=gpus,
        simulated=True,
    )


def _second(rng, number):
    time_ns = number * S
    found = []
    if number % 10 == 5:
        pid, end_ns = rng.choice([0, 1]), time_ns + rng.randrange(10**6, 4 * 10**8)
        who = [{"pid": pid, "gpu_id": gpu_id} for gpu_id in GPUS]
        found += [records.QueueEvict(time_ns=time_ns, trigger="userptr", **each) for each in who]
        found += [records.QueueRestore(time_ns=end_ns, **each) for each in who]
    time_ns += S - rng.randrange(1, 10**6)
    vmstat = {name: rng.randrange(1, 5000) for name in rng.sample(_COUNTERS, 4)}
    found.append(
        records.HostActivity(time_ns=time_ns, interval_ns=S, vmstat=vmstat, pressure_some_ns=0)
    )
    vram = {"gpu_id": GPUS[0], "vram_bytes": rng.randrange(1, 64) << 30}
    return found + [records.ProcessCounters(time_ns=time_ns, pid=pid, **vram) for pid in (0, 1)]


def _moved(batch, by_ns, first_pid):
    tables = []
    for table in batch.tables.values():
        columns = table.columns | {"time_ns": (arrays.raw(table, "time_ns") + by_ns).tobytes()}
        if "pid" in columns:
            columns["pid"] = (arrays.raw(table, "pid") + np.int32(first_pid)).tobytes()
        tables.append(Table(table.kind, table.length, columns))
    return batch.with_tables(tables, batch.order)


def batches(host, hours, *, each_second):
    """Yield a batch for each second or, which packs to the same, for each half hour."""
    rng, origin = random.Random(host), header(host)
    seconds = [_second(rng, number) for number in range(1800)]
    half = Batch([record for second in seconds for record in second], header=origin)
    places = np.cumsum(list(map(len, seconds)))[:-1].tolist() if each_second else []
    for number in range(2 * hours):
        time_ns = START + number * HOUR // 2
        job, halves = divmod(number, 2 * JOB_HOURS)
        pids = 1000 + 2 * job, 1001 + 2 * job
        news = []
        if halves == 0:
            news += [records.ProcessExit(time_ns=time_ns, pid=pid - 2) for pid in pids if job]
            who = {"name": "train", "job": str(9000 + job), "start_ns": time_ns}
            news += [records.Process(time_ns=time_ns, pid=pid, **who) for pid in pids]
        if number == 2 * hours - 1:
            which = {"gpu_id": GPUS[0], "sequence": 1}
            news.append(records.ResetStart(time_ns=time_ns, **which))
            news.append(records.ResetEnd(time_ns=time_ns + 1000, **which))
        if news:
            yield Batch(news, header=origin)
        yield from _moved(half, time_ns, pids[0]).split(places)
    yield Batch(header=origin, end=End(time_ns=START + hours * HOUR))


def write_packed(path, made, *, host="node1", max_bytes=2 << 30, pack=True):
    """Keep batches as a flight recorder of that host does."""

    def fail(error):
        raise error

    with mock.patch.object(folders, "host_name", lambda: host):
        rotation = Rotation(folders.Folder(str(path), max_bytes, Access()), max_bytes, fail)
    rotation.start()
    for batch in made:
        rotation.write([batch])
        rotation.pack(3600 * pack)
    rotation.finish()
    rotation.pack(3600 * pack)
    rotation.close()
    return path


def write_unpacked(path, made):
    """Keep them as the first release did: a frame for each batch, and no index."""
    os.makedirs(path)
    encoder = Encoder(compress=True)
    with open(path / "flight.node1.00000001.20260225T061320Z.msgpack.zst", "wb") as file:
        for batch in made:
            file.writelines(encoder.encode(batch))
    return path
