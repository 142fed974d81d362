import pytest

from support.report import MIB, MS, S, report_on, troubled
from tracer.analysis.report.figures import FIGURES, parse_condition


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("stalled>100ms", ("stalled", True, 100 * MS)),
        (" Stalled > 1.5 s ", ("stalled", True, 1500 * MS)),
        ("stalled>0", ("stalled", True, 0)),
        ("stalled>5%", ("stalled-share", True, 0.05)),
        ("longest_stall_ns>250", ("longest-stall", True, 250)),
        ("bytes_to_gpu<2MiB", ("to-gpu", False, 2 * MIB)),
        ("faults>1,000", ("faults", True, 1000)),
    ],
)
def test_a_condition_is_read(text, expected):
    assert parse_condition(text)[1:] == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("stalled", "in quotes"),  # what is left when the shell takes >100ms for a file
        ("stalled>=1s", "> or <"),
        ("stalled>-1s", "not a condition"),
        ("stalled>100", "stalled>100ms"),
        ("stalled>1GiB", "stalled>100ms"),
        ("faults>10ms", "faults>10"),
        ("faults>1,5", "faults>10"),
        ("stalled>1.2.3%", "5%"),
        ("speed>1", "no figure"),
        ("faults>" + "9" * 300, "not a condition"),
    ],
)
def test_a_wrong_one_says_what_to_write(text, said):
    with pytest.raises(ValueError, match=said):
        parse_condition(text)


def test_every_figure():
    report = report_on(troubled())
    assert {name: figure.read(report) for name, figure in FIGURES.items()} == {
        "duration": 20 * S,
        "stalled": 3 * S,
        "stalled-share": 0.15,
        "longest-stall": 3 * S,
        "stalls": 2,
        "retries": 5,
        "faults": 230,
        "fault-p50": 2 * MS,
        "fault-p99": 2 * MS,
        "migrations": 261,
        "migrated": 1280 * MIB,
        "to-gpu": 640 * MIB,
        "to-host": 640 * MIB,
        "round-trips": 30,
        "kernels": 2,
        "kernel-time": 6 * S,
        "copied": MIB,
        "resets": 1,
        "vm-faults": 1,
        "throttles": 1,
        "hangs": 0,
        "incidents": len(report.incidents),
        "lost": 1,
        "findings": 6,
    }
