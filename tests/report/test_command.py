"""report, diff and record's summary, as a user runs them."""

import json
import os
import pty
import subprocess
import termios

import pytest

import tracer
from support import KFD_TRACER, cli, need, need_program
from support.recordings import header, write
from support.report import (
    BASE,
    HOSTILE,
    MIB,
    MS,
    PID,
    S,
    fault,
    in_order,
    move,
    ping_pong,
    process,
    stall,
    troubled,
)
from tracer import records as r

# An eviction at 1 s, a restore put off at 2 s, and the real one at 9 s, on two GPUs.
LOG = "".join(
    f"{line} {gpu} {flag}\n"
    for line, flag in [
        ("9 1000000000 -4242", 1),
        ("a 2000000000 -4242", "R"),
        ("a 9000000000 -4242", 0),
    ]
    for gpu in ("d298", "2716")
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stall.log").write_text(LOG)


def save(name, events, **fields):
    return write(name, in_order(events), header(**fields), 20 * S)


def as_json(*arguments, **options):
    return json.loads(cli("report", "--json", *arguments, **options).stdout)


def on_terminal(*arguments, lines, columns, **environment):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (lines, columns))
    environment = {"TERM": "xterm", "LANG": "C.UTF-8"} | environment
    with subprocess.Popen([KFD_TRACER, *arguments], stdout=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown += os.read(ours, 65536)
    os.close(ours)
    return shown.decode()


def test_a_log_from_a_pipe_gives_the_contracts_fields():
    report = as_json("-", input=LOG)
    expected = {
        "host": None,
        "pid": PID,
        "stalls": 1,
        "stalled_ns": 8 * S,
        "longest_stall_ns": 8 * S,
    }
    expected |= {"retries": 1, "faults": 0, "bytes_to_gpu": 0, "bytes_to_host": 0}
    assert report["complete"] is True
    assert [{name: found[name] for name in expected} for found in report["processes"]] == [expected]
    assert [found["id"] for found in report["findings"]] == ["host-memory-stalls"]


def test_the_text_leads_with_the_answer_and_full_has_everything():
    save("t.msgpack", troubled())
    lines, full = (
        cli("report", "t.msgpack").stdout.splitlines(),
        cli("report", "t.msgpack", "--full").stdout,
    )
    assert lines[0].startswith("On GPU 53912, python (4242) made a forbidden memory access; then")
    assert len(lines) <= 48
    assert "--full shows more" in " ".join(lines)
    for text in (
        "Longest stalls",
        "compact_stall +12",
        "/python",
        "p99",
        "GiB/s",
        "gemm",
        "API calls",
        "Copies",
        "what was requested",
    ):
        assert text in full


def test_it_fits_a_small_terminal_whatever_it_holds():
    crowd = [
        e
        for pid in range(1, 300)
        for e in stall(S, pid * S // 20, pid=pid) + process("名" * 15, pid=pid)
    ]
    save("t.msgpack", troubled("x" * 300) + crowd + [r.Lost(time_ns=19 * S, where="driver")])
    lines = on_terminal("report", "t.msgpack", lines=24, columns=80, NO_COLOR="1").splitlines()
    assert len(lines) <= 22
    assert max(len(line) + line.count("名") for line in lines if "pid" not in line) <= 80
    assert "≥" in "".join(lines)
    assert "\x1b" not in "".join(lines)
    assert on_terminal("report", "stall.log", lines=24, columns=80).startswith("\x1b[1;31mpid 4242")


def test_hostile_names_stay_text():
    save("t.msgpack", troubled(HOSTILE), host=HOSTILE, command=(HOSTILE,))
    save("other.msgpack", stall(S, S))
    shown = [
        cli("report", "t.msgpack", "other.msgpack", "--full").stdout,
        cli("report", "t.msgpack").stdout,
        cli("diff", "other.msgpack", "t.msgpack").stdout,
        cli("record", "--from", "t.msgpack", "-o", "copy\x1b[2J.msgpack").stderr,
    ]
    for text in shown:
        assert "\\x1b[2J" in text
        assert text.replace("\n", "").isprintable()
    done = cli("report", "t.msgpack", "--json")
    assert done.stdout.isascii()
    assert json.loads(done.stdout)["processes"][0]["name"] == HOSTILE


def test_narrowing_and_merging():
    save("a.msgpack", troubled())
    save("b.msgpack", process(job="77") + stall(S, 2 * S), host="node2")

    def stalled(*options):
        processes = as_json("a.msgpack", "b.msgpack", *options)["processes"]
        return {(p["host"], p["pid"]): p["stalled_ns"] / S for p in processes if p["stalls"]}

    assert stalled() == {("node1", PID): 3, ("node1", 4243): 0.4, ("node2", PID): 2}
    assert stalled("--since", "2s", "--until", "5s") == {("node1", PID): 1, ("node2", PID): 1}
    assert stalled("--pid", "4243") == {("node1", 4243): 0.4}
    assert stalled("--job", "77") == {("node2", PID): 2}
    assert stalled("--around", "reset") == {("node1", 4243): 0.4}
    assert cli("report", "b.msgpack", "--pid", "5").stdout.startswith("Nothing that was traced")


def test_a_cut_off_recording_is_reported_as_such(tmp_path):
    data = (tmp_path / save("t.msgpack", fault(S, BASE))).read_bytes()
    (tmp_path / "t.msgpack").write_bytes(data[:-9])
    report = as_json("t.msgpack")
    assert (report["complete"], report["lower_bounds"], report["processes"][0]["faults"]) == (
        False,
        True,
        1,
    )
    assert "≥1" in cli("report", "t.msgpack", "--strict", status=1).stdout


def test_fail_if():
    held = cli(
        "report", "stall.log", "--fail-if", "faults>0", "--fail-if", "stalled>100ms", status=3
    )
    said = "Failed 'stalled>100ms': stalled is 8 s, over the limit of 100 ms"
    assert held.stderr == f"kfd-tracer: {said}\n"
    assert cli("report", "stall.log", "--fail-if", "stalled>8s").stderr == ""
    assert "try stalled" in cli("report", "stall.log", "--fail-if", "staled>1s", status=2).stderr
    save("blind.msgpack", [], settings={"kfd": None})
    assert "Not checked" in cli("report", "blind.msgpack", "--fail-if", "stalled>1s").stderr


def test_a_closed_pipe_does_not_hide_a_condition():
    reading, writing = os.pipe()
    os.close(reading)
    options = {"capture_output": False, "stdout": writing, "stderr": subprocess.PIPE}
    cli("report", "stall.log", "--fail-if", "stalls>0", status=3, **options)
    os.close(writing)


def test_record_ends_with_the_short_form():
    done = cli("record", "--from", "stall.log", "--fail-if", "stalled>1s", status=3)
    lines = done.stderr.splitlines()
    assert done.stdout == ""
    assert lines[0].startswith("pid 4242 was stopped for 8 s")
    assert lines[-2].endswith("kfd-tracer report trace.msgpack")
    assert len(lines) <= 14
    quiet = cli("record", "--from", "stall.log", "-q", "--force", "--fail-if", "stalls>0", status=3)
    assert len(quiet.stderr.splitlines()) == 1


def test_a_page_overwrites_nothing_unasked(tmp_path):
    cli("report", "stall.log", "--html", "page.html")
    assert "--force" in cli("report", "stall.log", "--html", "page.html", status=1).stderr
    assert "inputs" in cli("report", "stall.log", "--html", "stall.log", "--force", status=1).stderr
    assert "check the path" in cli("report", "stall.log", "--html", "no/page.html", status=1).stderr
    assert cli("report", "stall.log", "--html", "-").stdout == (tmp_path / "page.html").read_text()


def test_diff_says_whether_the_fix_worked():
    save("before.msgpack", stall(S, 8 * S) + ping_pong(10 * S, 50))
    save("after.msgpack", ping_pong(10 * S, 25, pid=7))
    save("blind.msgpack", [], settings={"kfd": None})
    text = cli(
        "diff", "before.msgpack", "after.msgpack", "--fail-if", "round-trips>9", status=3
    ).stdout
    assert text.startswith("Gone: host-memory-stalls. Still there: ping-pong. Time stalled fell")
    assert ["faults", "50", "25", "-50%"] in [line.split() for line in text.splitlines()]
    figures = json.loads(cli("diff", "before.msgpack", "after.msgpack", "--json").stdout)["figures"]
    assert figures["to-gpu"] == {"unit": "bytes", "before": 100 * MIB, "after": 50 * MIB}
    assert "Gone" not in cli("diff", "before.msgpack", "blind.msgpack").stdout


PROGRAM = """\
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
__attribute__((noinline)) void fill(char *p) { for (int i = 0; i < 1 << 21; i += 4096) p[i] = 1; }
__attribute__((noinline)) void peek(char *p) {
    p[8192] = 2;
}
int main(void) {
    char *p = mmap(0, 1 << 21, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fill(p);
    for (int trip = 0; trip < 20; trip++) {
        struct timespec now, pause = {0, 4000000};
        madvise(p, 1 << 21, MADV_DONTNEED);
        nanosleep(&pause, 0);
        peek(p);
        clock_gettime(CLOCK_BOOTTIME, &now);
        printf("%lu %lld\\n", (unsigned long)p, now.tv_sec * 1000000000LL + now.tv_nsec);
    }
}
"""


def test_real_samples_name_the_line_that_pulled_a_range_back(tmp_path):
    """The page faults and the program are real. The migrations are constructed around them."""
    (tmp_path / "app.c").write_text(PROGRAM)
    subprocess.run([need_program("gcc"), "-g", "-O1", "-o", "app", "app.c"], check=True)
    command = [KFD_TRACER, "record", "-q", "--sample", "page-faults/1", "--", "./app"]
    done = subprocess.run(command, capture_output=True, text=True)
    need(done.returncode == 0, f"perf cannot sample here: {done.stderr}")
    with tracer.read("trace.msgpack") as recording:
        real, events = recording.header, list(recording.records())
    for line in done.stdout.splitlines():
        address, time_ns = map(int, line.split())
        where = {"address": address, "size": 2 * MIB, "length": 1000, "pid": real.pid}
        events += move(time_ns - 2 * MS, trigger="pagefault_gpu", to="gpu", **where)
        events += move(time_ns, trigger="pagefault_cpu", to="host", **where)
    write("both.msgpack", in_order(events), real)
    report = as_json("both.msgpack")
    site = report["ranges"][0]["pulled_back_by"][0]
    assert (site["function"], site["file"].endswith("app.c"), site["line"]) == ("peek", True, 6)
    assert "pulled it back in peek (app.c:6)" in report["findings"][0]["evidence"]
