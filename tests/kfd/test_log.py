"""Text logs as people really keep them."""

import bz2
import gzip
import lzma

import pytest

import tracer
from support.logs import CAPTURES, decode, parse
from tracer import InputError
from tracer import records as r
from tracer.logs import driver_text as log
from tracer.recording.compression import compress

pytestmark = pytest.mark.usefixtures("either_decoder")

CLEAN = (CAPTURES / "linux-6.12.raw").read_text() + "c 1092 pyth\u00f6n\nf 1 2 3\ne 99 -1 7\n"


def each(template):
    lines = enumerate(CLEAN.splitlines(), 1)
    return "".join(template.format(line=line, n=n) for n, line in lines).encode()


SAVED = {
    "syslog": each("Dec  3 14:33:20 node1 kfd[812]: {line}\n"),
    "python logging": each("2026-03-01 04:30:{n:02},123 INFO gpu0 {line}\n"),
    "dmesg": each("[{n:5}.000123] {line}\n"),
    "ts": each("1772339400.{n:06} {line}\n"),
    "pdsh": each("node7: {line}\n"),
    "cat -n": each("{n:6}\t{line}\n"),
    "crlf": each("{line}\r\n"),
    "cr": each("{line}\r"),
    "padded": each("   {line}  \t\n"),
    "coloured": each("\x1b[32m{line}\x1b[0m\n"),
    "quoted": each('"{line}"\n'),
    "comments and blanks": each("# 9 1 -2 3 4\n\n{line}\n"),
    "comments after marks": b"\xef\xbb\xbf# 9 1000000000 -2 a 1\n"
    + each("\x1b[2m# {line}\n// {line}\n{line}\n"),
    "tput": each("\x1b[1m{line}\x1b(B\x1b[m\n"),
    "rsyslog's NUL": CLEAN.replace("d298 0\na 9483", "d298 #000\na 9483").encode(),
    "repr": "".join(f"INFO got {line + chr(10)!r}\n" for line in CLEAN.splitlines()).encode(),
    "docker": each('{{"log":"{line}\\n","stream":"stdout"}}\n').replace(b">", b"\\u003e"),
    "tabs": CLEAN.replace(" ", "\t").replace("f\t1\t2\t3", "f 1 2 3").encode(),
    "gzip and padding": gzip.compress(CLEAN.encode()) + bytes(300),
    "nul": b"\0" * 100 + each("{line}\0\n"),
    "no final newline": CLEAN.rstrip("\n").encode(),
    "no-break spaces": CLEAN.replace(" ", "\u00a0").encode(),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in two parts": gzip.compress(CLEAN[:500].encode()) + gzip.compress(CLEAN[500:].encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zstd": compress(CLEAN.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
def test_every_way_of_saving_gives_the_clean_result(saved):
    clean = decode(CLEAN, spans=True)
    assert len(clean) == 44
    assert decode(SAVED[saved], spans=True) == clean


def test_a_prefix_is_found_without_a_timed_line_to_learn_it_from():
    start, end = decode("Dec  3 14:33:20 node1 kfd: 3 1 job hang\n14:33:21 4 1\n")
    assert (start.kind, start.cause, end.kind) == ("reset_start", "job hang", "reset_end")


def test_a_jobs_own_line_is_not_taken_for_a_reset():
    _, stray = decode("log: 9 5 -7 a 1\nepoch: 3 10 batches left\n")
    assert stray == r.Unknown(time_ns=5, text="epoch: 3 10 batches left")


@pytest.mark.parametrize("line", ["epoch: 3 100", "next: 2 10:30", "step: 1 10:30"])
def test_nor_is_a_short_one_whose_prefix_nothing_vouches_for(line):
    assert decode(f"9 5 -7 a 1\n{line}\n")[1] == r.Unknown(time_ns=5, text=line)
    with pytest.raises(InputError, match="no driver line"):
        decode(f"Build log\n{line}\n")


@pytest.mark.parametrize("prefix", ["", "node7: "])
def test_a_name_that_looks_like_a_line_stays_a_name(prefix):
    lines = "9 1000000000 -42 a 1", "1 2a:a 9999 -42 a", "c 2a 9 5 -7 a 1"
    _, fault, start = decode("".join(f"{prefix}{line}\n" for line in lines))
    assert (fault.name, start.name) == ("a 9999 -42 a", "9 5 -7 a 1")


def test_a_rotated_log_is_one_log(tmp_path):
    (tmp_path / "kfd.log.10.gz").write_bytes(gzip.compress(b"9 1 -7 a 1"))
    (tmp_path / "kfd.log.2").write_bytes("a 2 -7 a R\n".encode("utf-16"))
    (tmp_path / "kfd.log.1").write_text("")
    (tmp_path / "kfd.log").write_text("a 9 -7 a 0\n")
    for paths in [tmp_path], sorted(tmp_path.iterdir()):
        with tracer.read(*paths) as recording:
            assert [(s.duration_ns, s.retries) for s in recording.records(r.Stall)] == [(8, 1)]


def test_a_line_with_no_time_gets_the_nearest_and_of_two_the_earlier():
    lines = ["3 1", "9 10 -7 a 1", "3 2", "3 3", "3 4", "9 20 -7 a 1", "3 5", "# no", "3 6"]
    resets = [record for record in decode("\n".join(lines)) if record.kind == "reset_start"]
    assert [reset.time_ns for reset in resets] == [10, 10, 10, 20, 20, 20]


def test_a_title_is_kept_and_named_in_a_warning():
    records, parser = parse(b"My GPU log\n9 5 -7 a 1\n")
    assert [record.kind for record in records] == ["unknown", "queue_evict"]
    assert parser.complete
    assert 'the first being "My GPU log"' in parser.problems[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"# nothing yet\n\n", "no driver line"),
        (b"hello\nworld\n" * 20_000, "no driver line"),
        (b"\x7fELF" + bytes(range(256)) * 10, "no driver line"),
        (gzip.compress(b"hello"), "no driver line"),
    ],
    ids=["empty", "comments", "prose", "binary", "gzip"],
)
def test_a_file_with_no_driver_line_is_an_error(data, message):
    with pytest.raises(InputError, match=message):
        parse(data)


def test_a_long_preamble_is_counted_where_it_is_not_kept():
    records, _ = parse(b"hello\n" * (log.MAX_WAITING + 7) + b"9 5 -7 a 1\n")
    assert records[-2] == r.Lost(time_ns=None, where="log", count=7, kinds=("unknown",))
    assert len(records) == log.MAX_WAITING + 2


def test_a_huge_line_is_cut_and_costs_no_other():
    records, _ = parse(b"9 5 -7 a 1\n", *[b"x" * 100_000] * 30, b"\n9 6 -7 a 1\n")
    assert [record.kind for record in records] == ["queue_evict", "unknown", "queue_evict"]
    assert records[1].text == "x" * log.MAX_UNKNOWN_TEXT + "..."


def test_a_cut_gzip_gives_its_whole_lines_and_says_so():
    whole = b"".join(b"9 %d -7 a 11\n" % (n * 7919) for n in range(5000))
    records, parser = parse(gzip.compress(whole)[:-3000])
    assert records == parse(whole)[0][: len(records)]
    assert 2000 < len(records) < 5000
    assert not parser.complete
    assert "cut short" in parser.problems[0]
