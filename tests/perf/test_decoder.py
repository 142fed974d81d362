"""Constructed rings: what the real kernel cannot be made to write on demand."""

import mmap
import os
import struct

import hypothesis
import pytest
from hypothesis import strategies

from support.perf import (
    PAGE,
    TRACEPOINT_FORMAT,
    TRACEPOINT_RAW,
    ring_mapping,
    ring_other,
    ring_record,
    ring_sample,
)
from tracer.perf import ring, syscall, tasks
from tracer.perf.decoder import BASE, Decoder, Fork, Layout
from tracer.perf.tracepoints import Format
from tracer.records import Lost, Mapping, Sample, TaskName

FAULTS = Layout(["other", "faults"], 1, BASE | syscall.ADDR, zero_is_address=True)
NOW = 999


def decoded(data, layout=FAULTS, offset_ns=0):
    found = Decoder(layout, 3).decode(data, NOW, offset_ns)
    return found.samples.records() if found.samples else [], found.others + found.forks


def gap(time_ns, count, where="perf"):
    return Lost(time_ns=time_ns, where=where, count=count, kinds=("sample",))


@hypothesis.given(
    runs=strategies.lists(strategies.sampled_from([0, 1, 2, 63, 64, 65, 1100]), max_size=4),
    threads=strategies.integers(1, 3),
    offset_ns=strategies.sampled_from([0, 255, 10**15]),
)
@hypothesis.settings(max_examples=40)
def test_runs_of_samples_between_other_records(runs, threads, offset_ns):
    data, expected, losses = b"", [], []
    for length in runs:
        for n in range(len(expected), len(expected) + length):
            fields = {"ip": 2**63 + n, "pid": -1, "tid": n % threads, "address": n * 9}
            data += ring_sample(fields["ip"], -1, fields["tid"], n, n * 9)
            expected.append(Sample(time_ns=n + offset_ns, event="faults", cpu=3, **fields))
        data += ring_other(2, struct.pack("=QQ", 1, length), 5) + ring_record(77, b"\x09" * 80)
        losses.append(gap(5 + offset_ns, length))
    assert decoded(data, offset_ns=offset_ns) == (expected, losses)


def test_an_address_of_zero_is_none_unless_it_is_a_fault():
    data = ring_sample(1, 2, 3, 4, 0) + ring_sample(1, 2, 3, 4, 8)
    samples, _ = decoded(data, FAULTS._replace(zero_is_address=False))
    assert [sample.address for sample in samples] == [None, 8]


def test_throttling_is_one_gap_of_unknown_size():
    pair = ring_other(5, bytes(24), 10) + ring_other(6, bytes(24), 11)
    assert decoded(pair * 3) == ([], [gap(10, None, "perf_throttle")])


def test_a_call_chain_and_a_tracepoints_fields():
    sample_type = BASE | syscall.PERIOD | syscall.CALLCHAIN | syscall.RAW
    layout = Layout(["t"], 0, sample_type, format=Format(TRACEPOINT_FORMAT))
    raw = struct.pack("=I", len(TRACEPOINT_RAW)) + TRACEPOINT_RAW
    (sample,), _ = decoded(
        ring_sample(1, 2, 3, 4, 1, 4, 2**64 - 128, 5, 2**64 - 512, 6, rest=raw), layout
    )
    assert (sample.callchain, sample.address) == ((5, 6), None)
    assert sample.fields == {
        "bo": 2**64 - 8,
        "error": -12,
        "ring": "gfx",
        "comm": "a\x1b\\xff",
        "ports": (80, 443),
        "dst": (5, 6),
    }


def test_fields_beyond_the_data_are_none():
    fields = Format(TRACEPOINT_FORMAT).decode(TRACEPOINT_RAW[:24])
    assert [name for name, value in fields.items() if value is not None] == ["bo", "error"]


def test_mappings_names_and_forks():
    data = ring_mapping(b"/lib/\xff.so", 1, build_id=b"\xab\xcd")
    data += ring_mapping(b"//anon", 2, protection=3)
    data += ring_other(3, struct.pack("=ii", 7, 8) + b"job\0", 3, misc=1 << 13)
    data += ring_other(7, struct.pack("=iiiiQ", 9, 7, 9, 8, 4), 4)
    _, found = decoded(data)
    place = {"pid": 7, "address": 0x1000, "size_bytes": 0x2000}
    library = {"path": "/lib/\\xff.so", "build_id": "abcd", "offset_bytes": 0x3000}
    assert list(tasks.Names().follow(reversed(found))) == [
        Mapping(time_ns=1, **place, **library, permissions="r-xp"),
        Mapping(time_ns=2, **place, offset_bytes=0, permissions="rw-p"),
        TaskName(time_ns=3, pid=7, tid=8, name="job", cause="exec"),
        TaskName(time_ns=4, pid=9, tid=9, name="job", cause="fork", parent_pid=7),
    ]


def test_the_table_of_names_is_bounded(monkeypatch):
    monkeypatch.setattr(tasks, "MAX_NAMES", 10)
    names = tasks.Names()
    first = TaskName(time_ns=0, pid=0, tid=0, name="job")
    chain = [Fork(n, n, n - 1, n, n - 1) for n in range(1, 100)]
    assert {record.name for record in names.follow([first, *chain])} == {"job"}
    assert len(names._names) <= 10


@pytest.mark.parametrize(
    "damage",
    [
        bytes(8),
        b"\x09",
        ring_sample(1, 2, 3, 4, 5)[:-8],
        ring_sample(1, 2, 3, 4),
        ring_record(10, bytes(16)),
        ring_other(2, struct.pack("=QQ", 1, 2**63), 1),
        ring_other(2, bytes(16), 2**63),
    ],
)
def test_damage_keeps_what_came_before_and_is_reported(damage):
    samples, others = decoded(ring_sample(1, 2, 3, 4, 5) + damage)
    assert ([sample.address for sample in samples], others) == ([5], [gap(NOW, None)])


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_records_that_wrap_come_out_whole(monkeypatch, machine):
    monkeypatch.setattr(syscall, "MACHINE", machine)
    monkeypatch.setattr(ring, "fence", ring.fence.__wrapped__)
    with open(os.memfd_create("ring"), "r+b") as file:
        file.truncate(2 * PAGE)
        reader = ring.Ring(file.fileno(), PAGE)
        with mmap.mmap(file.fileno(), 0) as kernel:
            head = 0
            for size in [40, PAGE - 48, 40, 0, PAGE, PAGE - 32, 8]:
                data = os.urandom(size)
                for byte in data:
                    kernel[PAGE + head % PAGE] = byte
                    head += 1
                struct.pack_into("=Q", kernel, 1024, head)
                assert reader.take() == data
                assert struct.unpack_from("=Q", kernel, 1032) == (head,)
        reader.close()
