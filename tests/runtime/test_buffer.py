"""The trace buffer: many writers under the sanitizers, and a reader that trusts nothing."""

import fcntl
import os
import random
import struct

import pytest
from fuzz import fuzz_shim_records

from support import sanitizers
from support.runtime import PROGRAMS, need_shim
from support.shim_buffer import BEGUN, LOG_HEAD_AT, JobsSide, entry, message, sealed_memory
from tracer.records import ApiCall, CodeObjectUnload, Kernel, KernelSymbol, Lost
from tracer.runtime import buffer, decoder, messages


@pytest.fixture
def job():
    need_shim()
    with JobsSide() as made:
        yield made


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_each_entry_is_delivered_once_or_counted(tmp_path, sanitizer):
    assert sanitizers.run(PROGRAMS / "ring_stress.c", sanitizer, tmp_path) == "ok\n"


def test_a_begun_entry_holds_up_no_other_and_is_open_at_the_end(job):
    job.log(message(2, 3, text=b"hipFree"))
    job.put(entry(0, name=3, time_ns=1), BEGUN)
    job.put(entry(0, name=3, time_ns=2))
    call = {"pid": 7, "tid": 8, "correlation_id": 1, "name": "hipFree"}
    assert job.read() == [ApiCall(time_ns=2, duration_ns=5, outcome="complete", **call)]
    assert job.read() == []
    assert job.read(last=True) == [ApiCall(time_ns=1, duration_ns=None, outcome="open", **call)]


@pytest.mark.parametrize(
    ("data", "state"),
    [
        (entry(3), 3),
        (entry(65535), 3),
        (entry(0, time_ns=-1), 3),
        (entry(0, tid=-(2**31)), 3),
        (entry(0, outcome=9), 3),
        (entry(0), 200),
        (entry(0), 1),  # the job was killed while it wrote
    ],
)
def test_a_senseless_entry_is_one_loss(job, data, state):
    job.put(data, state)
    job.put(entry(2))
    lost, kernel = job.read(last=True)
    assert (type(lost), lost.count, type(kernel), kernel.name) == (Lost, 1, Kernel, None)


@pytest.mark.parametrize(
    "bad",
    [
        struct.pack("IHH", 0, 1, 0),
        struct.pack("IHH", 2**32 - 1, 1, 0),
        struct.pack("IHH", 8, 4, 2),
        message(99),
        message(4, 1),
        message(4, 2**63, 1),
        message(1, text=b"x" * 16385),
        b"\1",
    ],
    ids=lambda bad: bad[:8].hex(),
)
def test_a_senseless_message_costs_only_the_rest_of_that_reading(job, bad):
    job.log(message(4, 10, 1) + bad)
    unload, lost = job.read()
    assert (unload.time_ns, type(lost), lost.count) == (10, Lost, None)
    assert "overwritten its trace buffer" in job.notices[0]
    job.log(message(4, 11, 2))
    assert job.read() == [CodeObjectUnload(time_ns=11, pid=7, code_object_id=2)]


def test_senseless_indexes_and_counts(job):
    struct.pack_into("Q", job.memory, LOG_HEAD_AT, 2**63)
    struct.pack_into("QQQ", job.memory, 0, 0, 2**64 - 1, 4)
    assert [(lost.count, lost.kinds[0]) for lost in job.read()] == [
        (None, "api_call"),
        (None, "copy"),
        (4, "kernel"),
    ]
    assert job.read() == []


def test_notices_are_few_and_short(job):
    job.log(b"".join(message(1, text=b"%d" % n * 999) for n in range(100)))
    assert job.read() == []
    assert (len(job.notices), max(map(len, job.notices))) == (decoder.MAX_NOTICES, 500)


def test_names_of_unloaded_code_make_room_for_new_ones(job, monkeypatch):
    monkeypatch.setattr(messages, "MAX_NAME_BYTES", 1000)

    def names_after(log, *numbers):
        job.log(log)
        for number in numbers:
            job.put(entry(2, name=number))
        return [record.name for record in job.read() if isinstance(record, Kernel)]

    def symbol(number):
        return message(5, 1, number, number, 0, 0, 0, text=b"%d" % number * 250)

    assert names_after(symbol(1) + symbol(2) + message(4, 1, 1), 1, 2) == ["1" * 250, "2" * 250]
    assert names_after(symbol(3), 2, 3) == ["2" * 250, "3" * 250]
    assert job.notices == []
    assert names_after(symbol(4), 3, 4) == ["3" * 250, None]
    assert "names" in job.notices[0]


def test_an_unload_follows_the_kernels_that_ran_from_it(job):
    job.log(message(5, 1, 1, 9, 0, 0, 0, text=b"k") + message(4, 2, 1))
    job.put(entry(2, name=9))
    assert list(map(type, job.read())) == [KernelSymbol, Kernel, CodeObjectUnload]


def test_only_sealed_memory_of_the_right_size_is_mapped(tmp_path):
    need_shim()
    reader = buffer.Reader(buffer.MIN_BYTES)
    plain = os.open(tmp_path / "file", os.O_RDWR | os.O_CREAT)
    os.ftruncate(plain, reader.file_bytes)
    can_shrink = sealed_memory(reader.file_bytes, fcntl.F_SEAL_GROW)
    for fd in plain, can_shrink, sealed_memory(reader.file_bytes - 1), *os.pipe():
        with pytest.raises(ValueError, match=r"not sealed|wrong size"):
            buffer.Buffer(fd, reader)
        os.close(fd)


def test_random_damage_gives_valid_records():
    need_shim()
    chance = random.Random(6)
    for _ in range(300):
        data = bytearray(fuzz_shim_records.seeds()[0])
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(data))
            data[at : at + 8] = chance.choice([b"\xff" * 8, b"\x80", chance.randbytes(8)]).ljust(8)
        fuzz_shim_records.check(bytes(data))
