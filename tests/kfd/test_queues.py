"""Reading a round of queues in C gives what reading them in Python does."""

import contextlib
import os
from unittest import mock

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import need
from tracer import records as r
from tracer.kfd import device, native
from tracer.kfd.queues import QueueReader

UNMAPS, VM_FAULTS = device.LANES[2], device.LANES[5]
UNMAP = b"b 1 -7 @1(1) a 1\n"
# A usual line, two halves of one, a rare one, nonsense, and reads that nearly fill either queue.
PIECES = [UNMAP, UNMAP[:9], UNMAP[9:], b"1 7:name\n", b"zz\n", UNMAP * 56, UNMAP * 480]


def read(writes, lane, learns_pid):
    """Return the records, the pids that were learnt, and the failures, after the pipe's end."""
    pids, failures = [], []
    with contextlib.ExitStack() as stack:
        ours, theirs = os.pipe2(os.O_NONBLOCK)
        stack.callback(os.close, ours)
        reader = QueueReader((1, 17), stack, lambda _, cause: failures.append(cause))
        queue = reader.queue(10, lane, ours)
        if learns_pid:
            queue.stream.on_first_pid = pids.append
        reader.add([queue], realtime=False)
        with open(theirs, "wb", 0) as pipe:
            for data in writes:
                pipe.write(data)
                reader.read_everything()
        reader.read_everything()
        list(reader.remove([queue], None))
    # What the driver does not stamp has the time at which it was read.
    records = [attrs.evolve(record, time_ns=0) for record in reader.decoder.take()]
    return records, pids, failures


@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=3).map(b"".join), max_size=5),
    st.sampled_from([UNMAPS, UNMAPS, VM_FAULTS]),
    st.booleans(),
)
def test_the_c_part_reads_as_python_does(writes, lane, learns_pid):
    need(native.MODULE, "the C part is not built")
    in_c = read(writes, lane, learns_pid)
    with mock.patch.object(native, "MODULE", None):
        assert read(writes, lane, learns_pid) == in_c


@pytest.mark.usefixtures("either_decoder")
def test_a_split_line_a_long_read_and_the_end_are_all_seen():
    records, pids, failures = read([UNMAP, UNMAP + UNMAP[:9], UNMAP[9:], UNMAP * 56], UNMAPS, True)
    assert [type(record) for record in records[:-2]] == [r.Unmap] * 59
    assert [lost.where for lost in records[-2:]] == ["driver", "read_error"]
    assert (pids, failures) == ([7], ["the descriptor was closed"])
