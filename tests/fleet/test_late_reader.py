"""Time that a reader does not hold was not traced. The messages go by no broker here."""

import pytest

from support.fleet import stall
from support.recordings import header
from tracer import Batch, End
from tracer.analysis import Analysis
from tracer.fleet.messages import Packer, Unpacker
from tracer.kfd.pairing import Pairers

S = 10**9


@pytest.mark.parametrize("first_second", [0, 900])
def test_a_process_that_is_stalled_half_of_every_second_is_so_for_a_late_reader(first_second):
    packer, one = Packer("kfd-tracer"), header()
    batches = [Batch(stall(at + S // 2, at + S), header=one) for at in range(0, 1000 * S, S)]
    messages = [packer.pack(batch) for batch in batches]
    messages.append(packer.pack(Batch(header=one, end=End(time_ns=1000 * S))))

    unpacker, pairers, analysis = Unpacker(), Pairers(), Analysis()
    for message in messages[first_second:]:
        for batch in unpacker.unpack(message, 0):
            for paired in pairers.feed(batch):
                analysis.add(paired)
    (process,) = analysis.report().processes
    assert process.stalls == 1000 - first_second
    assert process.stalled_ns / process.observed_ns == pytest.approx(0.5, abs=0.01)
