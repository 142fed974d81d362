"""Whatever values a recording holds, the live views and the Markdown print only text."""

from hypothesis import given, settings
from hypothesis import strategies as st
from report.test_any_input import HEADERS, RECORDS

from support.report import HOSTILE, paired
from tracer import Batch
from tracer.analysis import analyse
from tracer.records.kfd import SPANS
from tracer.views.report import share
from tracer.views.tail.incidents import IncidentWatch, interleave
from tracer.views.tail.lines import Formatter
from tracer.views.tail.merging import Merger
from tracer.views.top.board import Board
from tracer.views.top.cells import Look
from tracer.views.top.frame import Choices, render

COMMANDS = st.lists(st.sampled_from(["", "/", "a b", "/a b", "~", "İİİİ", HOSTILE]), max_size=3)


@settings(max_examples=25)
@given(st.lists(RECORDS, min_size=15, max_size=40), HEADERS, COMMANDS.map(tuple))
def test_tail_top_and_share_survive(records, header, command):
    batches = paired([r for r in records if type(r) not in SPANS], command=command, **header)
    batches.append(Batch([r for r in records if type(r) in SPANS], header=batches[0].header))
    formatter, merger, watch = Formatter(colour=False), Merger(), IncidentWatch()
    board = Board(is_local=False)
    lines = []
    for batch in batches:
        formatter.learn(batch)
        watch.add(batch)
        board.add(batch)
        lines += filter(None, (merger.line(batch.header, record) for record in batch))
    board.read()
    texts = list(map(formatter.format, interleave(lines, watch.take(everything=True))))
    for is_summary in False, True:
        frame = render(board, Look(width=200, is_summary=is_summary), Choices())
        texts += (line.text for line in frame)
    texts.append(share.render(analyse(batches)))
    assert "".join(texts).replace("\n", "").isprintable()
