import contextlib
import json
import signal
import subprocess

import pytest

import tracer
from support import cli, json_lines
from support.fleet import (
    HOSTILE,
    NatsServer,
    faults,
    reset,
    running_cli,
    stall,
    wait_until,
    without_module,
)
from support.recordings import header, write
from tracer import Batch, End, records
from tracer.recording.encoder import Encoder

ROUNDS, EACH = 30, 500


def by_host(path):
    found = {}
    with contextlib.suppress(tracer.InputError), tracer.read(path) as recording:
        for batch in recording.batches(spans=False):
            found.setdefault(batch.header.host, []).extend(batch)
    return found


def test_every_record_of_four_publishers_arrives_once_though_the_broker_is_killed(broker, tmp_path):
    archive, encoder = tmp_path / "fleet.msgpack", Encoder()
    headers = [header(host=f"node{n}") for n in range(4)]

    def send(first, last):
        for turn in range(first, last):
            for pid, (one, publisher) in enumerate(zip(headers, publishers, strict=True)):
                end = End(time_ns=10**9) if turn == ROUNDS - 1 else None
                batch = Batch([*faults(turn * EACH, EACH, pid), reset(turn)], header=one, end=end)
                publisher.stdin.buffer.writelines(encoder.encode(batch))
                publisher.stdin.flush()

    def has_arrived(rounds):
        counts = list(map(len, by_host(archive).values()))
        return len(counts) == 4 and min(counts) >= rounds * (EACH + 1)

    with contextlib.ExitStack() as stack:
        arguments = "--from", broker.url, "--history", "all", "-o", archive, "-q"
        follower = stack.enter_context(running_cli("record", *arguments))
        arguments = "record", "--from", "-", "--publish", broker.url
        publishers = [
            stack.enter_context(running_cli(*arguments, stdin=subprocess.PIPE)) for _ in headers
        ]
        send(0, 5)
        wait_until(lambda: has_arrived(5))
        send(5, 12)  # which are on their way when it dies
        broker.kill()
        send(12, 20)
        for process in follower, *publishers:
            assert any("cannot" in line for line in process.stderr)
        broker.start()
        for publisher in publishers:
            assert any("with 0 records given up" in line for line in publisher.stderr)
        send(20, ROUNDS)
        for publisher in publishers:
            assert (publisher.communicate()[1], publisher.returncode) == ("", 0)
        wait_until(lambda: has_arrived(ROUNDS))
        follower.send_signal(signal.SIGINT)
        assert follower.wait() == 0
    assert by_host(archive) == {
        one.host: [r for n in range(ROUNDS) for r in (*faults(n * EACH, EACH, pid), reset(n))]
        for pid, one in enumerate(headers)
    }
    assert json.loads(cli("report", "--json", archive).stdout)["complete"]


def test_tail_and_top_follow_every_host(broker, tmp_path):
    hosts = ["node1", HOSTILE.replace("\udcff", "")]
    for host in hosts:
        events = [records.Process(time_ns=0, pid=7, name="train"), *stall(10**9, 3 * 10**9)]
        path = write(tmp_path / "one.msgpack", events, header(host=host))
        cli("record", "--from", path, "--publish", broker.url, cwd=tmp_path)
    assert not (tmp_path / "trace.msgpack").exists()

    def lines_of(*arguments, until):
        arguments += "--from", broker.url, "--history", "1h"
        with running_cli(*arguments, stdout=subprocess.PIPE) as process:
            text = ""
            while not until(text):
                line = process.stdout.readline()
                assert line, process.stderr.read()
                text += line
            process.terminate()
            assert process.communicate()[1] == ""
            assert process.returncode == 0
            return text

    rows = json_lines(
        lines_of("tail", "--json", "--kind", "stall", until=lambda t: t.count("\n") == 2)
    )
    assert sorted(row["host"] for row in rows) == sorted(hosts)
    assert {row["unix_ns"] for row in rows} == {header().unix_ns(10**9)}
    for arguments in ["tail"], ["top", "--interval", "100ms"]:
        text = lines_of(*arguments, until=lambda text: "node1" in text and 'a"b' in text)
        assert "\x1b" not in text


def test_a_secret_reaches_no_file_message_or_line(tmp_path):
    with NatsServer(tmp_path, "authorization { user: ann, password: s3cret }").start() as broker:
        url, path = broker.url.replace("//", "//ann:s3cret@"), tmp_path / "run.msgpack"
        said = cli("record", "--publish", url, "-o", path, "--", "true", f"--broker={url}").stderr
        with tracer.read(path) as recording:
            assert recording.header.command == (
                "true",
                f"--broker={url.replace('ann:s3cret', '***')}",
            )
        copy = tmp_path / "copy.msgpack"
        with running_cli("record", "--from", url, "--history", "all", "-o", copy):
            wait_until(lambda: any(by_host(copy).values()))
        wrong = url.replace("ann", "bob")
        done = cli("record", "--publish", wrong, "--", "sh", "-c", "echo ran; exit 7", status=7)
        assert (done.stdout, done.stderr.count("refused the login")) == ("ran\n", 1)
        said += done.stderr + cli("tail", "--from", wrong, status=1).stderr
        said += cli("tail", "--from", url.replace("nats:", "nat:"), status=1).stderr
    assert b"s3cret" not in said.encode() + path.read_bytes() + copy.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--publish localhost:4222", "write nats://HOST"),
        ("--publish {url} --from {url}/kfd-tracer", "would never end"),
        ("--publish {url} --nats-key a", "needs its certificate"),
        ("--from {url} --history ever", "or all"),
        ("--history 5m", "goes with --from"),
        ("--spool 1M", "goes with --publish"),
        ("--nats-ca a", "go with --publish"),
    ],
)
def test_wrong_usage(tmp_path, arguments, words):
    arguments = arguments.format(url=NatsServer(tmp_path).url).split()
    assert words in cli("tail", *arguments, status=2).stderr


def test_a_missing_extra_says_how_to_install_it(tmp_path):
    url, environment = NatsServer(tmp_path).url, without_module(tmp_path, "nats")
    for option in "--publish", "--from":
        assert "pip install '.[nats]'" in cli("tail", option, url, status=1, env=environment).stderr
