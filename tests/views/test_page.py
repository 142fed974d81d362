"""The HTML page, in Chromium."""

import itertools

import pytest

from support import cli
from support.recordings import header, write
from support.report import (
    BASE,
    HOSTILE,
    MIB,
    MS,
    S,
    fault,
    in_order,
    move,
    ping_pong,
    report_on,
    troubled,
)

# The class of what is drawn at each of 900 points along a line across a picture.
ACROSS = """([picture, height]) => {
    picture.scrollIntoView({block: 'center'});
    const box = picture.querySelector('rect.lane').getBoundingClientRect();
    return Array.from({length: 900}, (_, step) => document.elementFromPoint(
        box.left + box.width * (step + 0.5) / 900, box.top + box.height * height
    ).getAttribute('class'));
}"""


@pytest.fixture
def show(open_html, tmp_path):
    """Open the page that the command makes of some events."""

    def show(events, **fields):
        path = write(tmp_path / "t.msgpack", in_order(events), header(**fields), 20 * S)
        return open_html(cli("report", path, "--html", "-").stdout)

    return show


def runs(page, number, height):
    picture = page.get_by_role("img", name="Addresses by time").nth(number).element_handle()
    sides = (found.rpartition("-")[2] for found in page.evaluate(ACROSS, [picture, height]))
    return [side for side, _ in itertools.groupby(sides) if side != "lane"]


def test_the_page_has_the_answer_a_timeline_and_stripes_for_ping_pong(show):
    page = show(troubled())
    assert page.inner_text("h1") == report_on(troubled()).summary
    assert "GPU 53912 was reset" in page.inner_text(".incidents")
    timeline = page.get_by_role("img", name="Timeline")
    lane, bar = (
        timeline.locator(f"rect.{name}").first.bounding_box() for name in ("lane", "stall")
    )
    assert (bar["x"] - lane["x"]) / lane["width"] == pytest.approx(4 / 20, abs=0.002)
    assert bar["width"] / lane["width"] == pytest.approx(3 / 20, abs=0.002)
    assert runs(page, 0, 0.3) == ["gpu", "host"]
    assert runs(page, 0, 0.9) == ["gpu", "host"] * 30
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280


def test_a_fast_ping_pong_of_one_page_among_gigabytes_is_plain(show):
    events = move(0, BASE, 8000 * MIB, "prefetch", to="gpu")
    page = show(events + ping_pong(S, 2000, address=BASE - 4096, size=4096, period=4 * MS))
    assert runs(page, 0, 0.1)[-2:] == ["both", "host"]
    assert runs(page, 1, 0.5)[:22] == ["gpu", "host"] * 11
    assert page.locator("svg text", has_text="2,000 round trips").is_visible()


def test_faults_are_drawn_where_nothing_migrates(show):
    page = show([e for n in range(100) for e in fault(n * 100 * MS, BASE + n * MIB)])
    assert page.locator("path.fault:not(.area)").bounding_box()["height"] > 200


def test_hostile_names_stay_text(show):
    page = show(troubled(HOSTILE), host=HOSTILE, command=(HOSTILE,), simulated=True)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.inner_text("h1").startswith("[simulated] ")
    assert "<img src=x" in page.locator(".finding").first.inner_text() + page.inner_text("h1")
    assert page.inner_text("body").count("<img src=x onerror=alert(1)>\\x1b[2J") > 10
    assert not {"\x1b", "\u202e"} & set(page.content())


def test_an_empty_trace_explains_itself(show):
    assert "no AMD GPU was found" in show([], gpus=(), settings={"kfd": None}).inner_text("h1")
