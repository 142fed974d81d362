"""Zooming and hovering on the page of an hour, in Chromium."""

import re

import pytest

from support.recordings import GPU0
from support.report import HOSTILE, MS, PID, S, paired, ping_pong, process, stall
from tracer import records as r
from tracer.analysis import analyse
from tracer.views.report import page as pages

HOUR = 3600 * S


def step(number, start, length, name="step"):
    who = {"pid": PID, "tid": PID, "outcome": "complete"}
    return r.Mark(time_ns=start, name=name, duration_ns=length, values={"number": number}, **who)


def an_hour():
    """Step 7 is stopped for the second from 2000 s on, by compaction. The GPU is reset later."""
    cause = {"cause": "compaction", "culprit_pid": 41, "culprit_name": HOSTILE}
    return [
        *process(rank=5),
        *stall(2000 * S, S, retries=3),
        r.StallCause(time_ns=2000 * S, pid=PID, **cause),
        *(step(number, (1992 + number) * S, S) for number in range(7)),
        step(7, 1999 * S, 3 * S),
        *ping_pong(2001 * S, 40),
        r.ResetStart(time_ns=3000 * S, gpu_id=GPU0, sequence=1),
    ]


@pytest.fixture(scope="module")
def report():
    return analyse(paired(an_hour(), end=HOUR), charts=True)


@pytest.fixture
def page(open_html, report):
    return open_html(pages.render(report))


def share_of_lane(page, selector):
    """Return where an element begins and how wide it is, as shares of the axis."""
    lane = page.locator("rect.lane").first.bounding_box()
    box = page.locator(selector).first.bounding_box()
    return (box["x"] - lane["x"]) / lane["width"], box["width"] / lane["width"]


def drag(page, chart, start, end):
    lane = page.locator("svg.zooms").nth(chart).locator("rect.lane").first
    lane.evaluate("lane => lane.scrollIntoView({block: 'center'})")
    box = lane.bounding_box()
    y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + start * box["width"], y)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], y, steps=3)
    page.mouse.up()


def ticks(page):
    return [chart.text_content() for chart in page.locator("svg.zooms .ticks").all()]


def test_dragging_finds_a_second_in_an_hour_on_every_chart(page):
    left, width = share_of_lane(page, "rect.stall")
    assert left == pytest.approx(2000 / 3600, abs=0.002) and 0.001 < width < 0.002
    whole = ticks(page)
    drag(page, 0, left - 0.02, left + 0.02)
    assert share_of_lane(page, "rect.stall")[1] == pytest.approx(1 / 144, rel=0.1)
    left, _ = share_of_lane(page, "rect.stall")
    drag(page, 1, left + 0.02, left - 0.02)  # backwards, and on the picture of addresses
    left, width = share_of_lane(page, "rect.stall")
    assert width == pytest.approx(1 / 5.76, rel=0.1)
    # The ping-pong began as the stall ended, in the rates and among the addresses alike.
    assert share_of_lane(page, "path.area.to-host")[0] == pytest.approx(left + width, abs=0.01)
    assert share_of_lane(page, "path.on-gpu")[0] == pytest.approx(left + width, abs=0.01)
    timeline, addresses = ticks(page)
    assert timeline == addresses and re.search(r":33:20.*:33:21", timeline)
    page.get_by_role("button", name="Back").click()
    assert share_of_lane(page, "rect.stall")[1] == pytest.approx(1 / 144, rel=0.1)
    page.locator("rect.lane").first.dblclick()
    assert ticks(page) == whole


def test_pointing_gives_the_details(page):
    def tip(selector):
        page.locator(selector).first.hover(force=True)
        return page.inner_text("#tip")

    assert "was reset" in tip("rect.incident")
    page.get_by_role("button", name="Longest stall").click()
    assert re.fullmatch(
        r"Stopped for 1 s at \S+ \d\d:\d3:20.000 by memory compaction by <img .*3 retries",
        tip("rect.stall"),
    )
    assert re.match(r"step 7 at .* took 3 s, and was stopped for 1 s", tip("rect.band.stopped"))
    assert page.locator("text.inside").all_text_contents() == ["step 6", "step 7"]
    assert tip("path.area.fault").startswith("GPU page faults: 40 in the 1 s from ")
    assert re.match(r"0x7f3a00\w+ at .*: (on|moving)", tip("path.on-gpu"))
    assert page.locator("img").count() == 0


def test_without_scripts_it_shows_the_same_whole_trace(open_html, report):
    scripted = open_html(pages.render(report))
    plain = open_html(pages.render(report), scripts=False)
    assert ticks(plain) == ticks(scripted) and not plain.locator("#zoom").is_visible()
    assert share_of_lane(plain, "rect.stall") == pytest.approx(
        share_of_lane(scripted, "rect.stall"), abs=0.001
    )
    assert plain.locator("rect.stall title").text_content().startswith("Stopped for 1 s")


def test_a_notebook_shows_the_page_and_it_zooms_there(open_html, report):
    frame = open_html(f"<!doctype html><meta charset=utf-8>{report._repr_html_()}").frame_locator(
        "iframe"
    )
    assert frame.locator("h1").inner_text() == report.summary
    frame.get_by_role("button", name="Longest stall").click()
    assert frame.locator("#showing").inner_text().startswith("Showing 5 s from")


def test_hosts_are_lined_up_by_the_wall_clock_over_days(open_html):
    day, midnight = 24 * HOUR, 20_000 * 24 * HOUR
    first = paired(stall(3 * day, HOUR), end=7 * day, start_unix_ns=midnight)
    second = paired(stall(day, HOUR), end=2 * day, start_unix_ns=midnight + 2 * day, host="node2")
    page = open_html(pages.render(analyse(first + second, charts=True)))
    one, other = (bar.bounding_box()["x"] for bar in page.locator("rect.stall").all())
    assert one == pytest.approx(other, abs=1)
    assert "2024-10-07" in ticks(page)[0] and page.locator("rect.untraced").count() == 2


def test_a_storm_of_stalls_and_marks_keeps_the_page_small_and_the_longest_on_it():
    events = [e for n in range(6000) for e in stall(n * 3 * MS, MS, gpus=[GPU0])]
    events += [step(n, n * 3 * MS, 2 * MS) for n in range(6000)]
    events += [*stall(19 * S, 500 * MS), step(6000, 19 * S, 600 * MS)]
    html = pages.render(analyse(paired(events), charts=True))
    assert len(html) < 1_000_000 and "2,000 longest of 6,001" in html
    assert "Stopped for 500 ms at 19 s" in html and "step 6000 at 19 s took 600 ms" in html
