"""Times as people type them, and as we print them."""

import datetime
import time

import pytest

from tracer.recording.moments import Moment, parse_moment, settle
from tracer.text import format_date, format_duration

S = 10**9
NOON = 1_772_020_800 * S  # 2026-02-25 12:00 UTC, which is 13:00 in Berlin


@pytest.fixture(autouse=True)
def berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("90", Moment(90 * S)),
        ("+1h30m", Moment(5400 * S)),
        (" 10sec ", Moment(10 * S)),
        ("-5 min", Moment(300 * S, "end")),
        ("\N{MINUS SIGN}5m", Moment(300 * S, "end")),
        (format_duration(7 * 86400 * S), Moment(7 * 86400 * S)),
        ("@1772020800.5", Moment(NOON + S // 2, "unix")),
        ("2026-02-25 13:00", Moment(NOON, "unix")),
        ("2026/2/25 1:00 PM", Moment(NOON, "unix")),
        ("2026-02-25t12:00:00.000000007z", Moment(NOON + 7, "unix")),
        ("2026-02-25 07:00 -0500", Moment(NOON, "unix")),
        ("2026-02-25 14:00:00 CEST", Moment(NOON, "unix")),
        ("20260225T1300", Moment(NOON, "unix")),
        ("2026-02-25", Moment(NOON - 13 * 3600 * S, "unix")),
    ],
)
def test_spellings(text, moment):
    assert parse_moment(text) == moment


def test_what_we_print_reads_back_in_summer_and_winter():
    for unix_ns in NOON, NOON + 150 * 86400 * S:
        assert parse_moment(format_date(unix_ns)) == Moment(unix_ns, "unix")


@pytest.mark.parametrize(
    ("text", "after_noon_ns"),
    [
        ("13:00", 0),
        ("12:00 UTC", 0),
        ("13:39:32.428881", (39 * 60 + 32) * S + 428_881_000),
        ("4:30", -17 * 1800 * S),
        ("Feb 25 13:00:01", S),
        ("february 24", -37 * 3600 * S),
    ],
)
def test_a_time_with_no_date_is_the_nearest_to_the_inputs(text, after_noon_ns):
    assert settle(parse_moment(text), NOON - 60 * S, NOON + 3600 * S).ns == NOON + after_noon_ns


def test_words_count_from_now():
    before = datetime.date.today()
    found = datetime.datetime.fromtimestamp(parse_moment("Yesterday 04:30").ns / S)
    assert found.time() == datetime.time(4, 30)
    assert found.date() + datetime.timedelta(1) in (before, datetime.date.today())
    assert datetime.datetime.fromtimestamp(parse_moment("today").ns / S).time() == datetime.time()
    early, ago, late = time.time_ns(), parse_moment("2h ago"), time.time_ns()
    assert early <= ago.ns + 7200 * S <= late


@pytest.mark.parametrize(
    "text", ["20261223", "1772020800", "0430", "03/04/2026", "3.4.26 10:00", "2026-10-25 02:30"]
)
def test_what_could_mean_two_things_is_refused(text):
    with pytest.raises(ValueError, match="is ambiguous"):
        parse_moment(text)


@pytest.mark.parametrize(
    "text",
    ["", "-", "25:00", "13:00 pm", "2026-02-30", "ju 5", "--5m", "nan", "04:30 PST", "9" * 30],
)
def test_nonsense_is_refused(text):
    with pytest.raises(ValueError, match=r"not a time|ambiguous"):
        parse_moment(text)
