"""Attaching to a job whose queues are already stopped."""

import pytest

import tracer
from support.logs import S
from tracer.analysis import analyse


@pytest.mark.parametrize(
    ("lines", "finding", "words"),
    [
        ([("a", 1, "R"), ("a", 60, "R")], "stuck-restore", "still was at the end, after 59 s"),
        ([("a", 1, "R"), ("a", 4, "0"), ("9", 60, "1")], "unexplained-stalls", "at least 3 s"),
        ([("a", 1, "0"), ("a", 2, "R"), ("a", 60, "0")], None, None),  # a restore that failed
        ([("9", 1, "3"), ("a", 1, "R"), ("a", 1, "0"), ("a", 60, "0")], None, None),
    ],
)
def test_a_retry_with_no_eviction_is_never_an_all_clear(tmp_path, lines, finding, words):
    (log := tmp_path / "a.log").write_text("".join(f"{i} {t * S} -42 a {x}\n" for i, t, x in lines))
    with tracer.read(log) as recording:
        report = analyse(recording.batches())
    assert [each.id for each in report.findings] == [finding] * bool(finding)
    assert report.lower_bounds == bool(finding)
    assert not finding or words in report.summary
