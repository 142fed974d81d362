"""Constructed recordings for the exports' tests, and Perfetto's trace processor."""

import contextlib
import importlib.util
import typing

import attrs

from support import RIGS, need, need_program
from tracer import records
from tracer.records.batch import Batch
from tracer.records.header import End, Gpu, Header
from tracer.records.schema import KINDS, fields

MS = 10**6
S = 10**9
START = 1000 * S
UNIX = 1_772_000_000 * S  # 2026-02-25 06:13:20 UTC
GPU, OTHER_GPU = 53912, 10006
HIGH_ADDRESS = 0xFFFF_8000_0000_1000

HOSTILE = (
    "=cmd()",
    "\x1b[2J\x1b]0;title\x07",
    "two\nlines\r",
    '"a",b;=1+1',
    "<script>x</script>",
    "../../up",
    "100%s%2F",
    "\\xff\u202eé\u2028",
    "nul\0",
)


def origin(host="node1", **changes):
    facts = {"trace_id": f"trace-of-{host}", "start_ns": START, "start_unix_ns": UNIX}
    return Header(**{"host": host, "target": "all", "page_size": 4096} | facts | changes)


def trace(found, header=None, end_ns=START + 100 * S):
    """One whole trace, as the reader gives it."""
    header = header or origin()
    last = Batch(header=header, end=End(time_ns=end_ns))
    return [Batch(header=header), Batch(found, header=header), last]


def stall(start, end, pid=1, gpu_id=GPU, trigger="userptr"):
    """The events of a stall, at times after START. With no `end`, it stays open."""
    who = {"pid": pid, "gpu_id": gpu_id}
    events = [records.QueueEvict(time_ns=START + start, trigger=trigger, **who)]
    return events if end is None else [*events, records.QueueRestore(time_ns=START + end, **who)]


def fault(start, end, pid=1, gpu_id=GPU, address=0x7F00_0000_0000):
    who = {"pid": pid, "gpu_id": gpu_id, "address": address}
    return [
        records.FaultStart(time_ns=START + start, access="write", **who),
        records.FaultEnd(time_ns=START + end, resolution="migrated", **who),
    ]


def migration(start, end, pid=1, to=GPU, address=0x7F00_0000_0000, size_bytes=2**21, error=0):
    move = {"pid": pid, "address": address, "size_bytes": size_bytes, "dst_gpu_id": to}
    move |= {"src_gpu_id": 0 if to else GPU, "trigger": "pagefault_gpu" if to else "pagefault_cpu"}
    return [
        records.MigrateStart(time_ns=START + start, **move),
        records.MigrateEnd(time_ns=START + end, error=error, **move),
    ]


def call(start, length, name="hipLaunchKernel", pid=1, correlation_id=None):
    return records.ApiCall(name=name, **_activity(start, length, pid, correlation_id))


def kernel(start, length, name="add", pid=1, correlation_id=None, queue_id=1):
    return records.Kernel(
        **_activity(start, length, pid, correlation_id),
        **{"name": name, "gpu_id": GPU, "queue_id": queue_id, "dispatch_id": start},
        **{"dispatch_ns": START + start, "grid": (4096, 1, 1), "workgroup": (256, 1, 1)},
    )


def copy(start, length, pid=1, correlation_id=None):
    activity = _activity(start, length, pid, correlation_id)
    return records.Copy(size_bytes=2**26, src_gpu_id=0, dst_gpu_id=GPU, **activity)


def _activity(start, length, pid, correlation_id):
    who = {"pid": pid, "tid": pid, "correlation_id": correlation_id}
    return who | {"time_ns": START + start, "duration_ns": length, "outcome": "complete"}


def in_order(found):
    return sorted(found, key=lambda record: record.time_ns)


def example(kind, text="text", *, bare=False):
    """A record with `text` wherever text can be. If `bare`, None wherever that can be."""

    def value(field):
        if bare and field.optional:
            return None
        if field.form == "enum":
            return field.names[0]
        if field.form == "number":
            special = {"time_ns": START + MS, "address": HIGH_ADDRESS}
            return special.get(field.name, 0.5 if field.dtype == "f8" else 7)
        if field.form != "object":
            return text if field.form == "text" else True
        inner = typing.get_args(field.type)
        if typing.get_origin(field.type) is dict:
            return {text: 3 if inner[1] is int else text}
        return (text if inner[0] is str else 3,)

    return kind(**{name: value(field) for name, field in fields(kind).items()})


def every_kind(text="text", *, bare=False):
    return [example(kind, text, bare=bare) for kind in KINDS]


def as_dict(record):
    return attrs.asdict(record, recurse=False)


def training_job():
    """A simulated job of five steps: one stalls, and one ping-pongs managed memory."""
    pid, now, faults = 4242, 0, 0
    found = [records.Process(time_ns=START, pid=pid, name="train.py")]
    for step in range(5):
        first, wait = 10 * step + 1, {1: 34 * MS, 3: 28 * MS}.get(step, 0)
        found += [
            call(now, 2 * MS, "hipMemcpyAsync", pid, first),
            copy(now + MS, 9 * MS, pid, first),
            call(now + 3 * MS, 2 * MS, pid=pid, correlation_id=first + 1),
            kernel(now + 11 * MS, 18 * MS + wait, "attention_forward", pid, first + 1),
            call(now + 6 * MS, 2 * MS, pid=pid, correlation_id=first + 2),
            kernel(now + 30 * MS + wait, 8 * MS, "adam_step", pid, first + 2),
            call(now + 9 * MS, 30 * MS + wait, "hipDeviceSynchronize", pid),
        ]
        whole = _activity(now, 40 * MS + wait, pid, None)
        del whole["correlation_id"]
        found.append(records.Mark(name="step", values={"number": step}, **whole))
        if step == 1:
            culprit = {"cause": "compaction", "culprit_pid": 41, "culprit_name": "kcompactd0"}
            found.append(records.StallCause(time_ns=START + now + 18 * MS, pid=pid, **culprit))
            found += stall(now + 18 * MS, now + 18 * MS + wait, pid)
        for turn in range(4 if step == 3 else 0):
            at = now + (14 + 9 * turn) * MS
            found += fault(at, at + 5 * MS, pid) + migration(at + MS, at + 4 * MS, pid)
            found += migration(at + 6 * MS, at + 8 * MS, pid, to=0)
        now += 41 * MS + wait
    for at in range(0, now, 10 * MS):
        faults += (delta := 900 if 170 * MS < at <= 210 * MS else 40)
        found.append(
            records.Counter(time_ns=START + at, name="page-faults", value=faults, delta=delta)
        )
    found.append(records.Lost(time_ns=START + 209 * MS, where="driver", gpu_id=GPU))
    header = origin(gpus=(Gpu(gpu_id=GPU, simulated=True),), simulated=True)
    return trace(in_order(found), header, START + now)


@contextlib.contextmanager
def trace_processor(path):
    """Gives `query(sql)`, which returns tuples. Perfetto must have had nothing to complain of."""
    need_program("node")
    need(importlib.util.find_spec("viztracer"), "viztracer is not installed")
    spec = importlib.util.spec_from_file_location("tp", RIGS / "perfetto" / "tp.py")
    spec.loader.exec_module(tp := importlib.util.module_from_spec(spec))
    with tp.load(path) as rows:

        def query(sql):
            return [tuple(row.values()) for row in rows(sql)]

        assert query("select name, value from stats where value > 0 and severity != 'info'") == []
        yield query
