"""Packing and the index change how much is read, and never an answer."""

import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys

import attrs
import pytest

import tracer
from support import TESTS, history
from support.fleet import feeding, until
from support.history import GPUS, START, S
from tracer import Batch, End, InputError, records, sinks
from tracer.analysis import analyse
from tracer.recording import inputs, parser, rotation, summary
from tracer.recording.inputs import Inputs
from tracer.recording.selection import Selection

LENGTH_S = 20_000


def story(seed):
    """Jobs that come and go on reused pids, with nested and endless stalls, faults and loss."""
    rng, header = random.Random(seed), history.header("node1")
    alive, depths = {}, {}
    for number in range(400):
        now = {"time_ns": START + number * LENGTH_S // 400 * S + rng.randrange(S)}
        pid = rng.choice([1, 2, 3])
        who = now | {"pid": pid, "gpu_id": rng.choice(GPUS)}
        key, chance = (pid, who["gpu_id"]), rng.random()
        if pid not in alive:
            alive[pid] = {"job": rng.choice("ab"), "start_ns": now["time_ns"]}
            found = [records.Process(**now, pid=pid, namespace_pid=pid + 10, **alive[pid])]
            found.append(records.Mapping(**now, pid=pid, address=number, size_bytes=1))
        elif chance < 0.03:
            del alive[pid]
            depths = {each: depth for each, depth in depths.items() if each[0] != pid}
            found = [records.ProcessExit(**now, pid=pid)]
        elif chance < 0.04:
            found = [records.Lost(**now, where="driver", gpu_id=who["gpu_id"])]
        elif chance < 0.06:
            found = [records.ResetStart(**now, gpu_id=who["gpu_id"], sequence=number)]
        elif chance < 0.08:
            found = [records.VmFault(**now, gpu_id=who["gpu_id"], tid=pid, name="x")]
        elif chance < 0.15:
            found = [records.FaultStart(**who, address=number, access="read")]
        elif chance < 0.25:
            memory = now | {"pid": pid, "tid": pid, "address": rng.randrange(3)}
            allocation = records.Allocation(**memory, size_bytes=1, memory="device")
            found = [rng.choice([allocation, records.Free(**memory)])]
        elif chance < 0.35:
            found = [records.QueueRestore(**who, rescheduled=True)]
        elif depths.get(key) and chance < 0.85:
            depths[key] -= 1
            found = [records.QueueRestore(**who)]
        else:
            depths[key] = depths.get(key, 0) + 1
            found = [records.StallCause(**now, pid=pid, cause="fork", culprit_pid=number)]
            found.append(records.QueueEvict(**who, trigger=rng.choice(["svm", "userptr", "ttm"])))
        yield Batch(found, header=header)
    yield Batch(header=header, end=End(time_ns=START + LENGTH_S * S))


def answer(folder, **options):
    try:
        with tracer.read(folder, **options) as recording:
            batches = list(recording.batches())
    except InputError as error:
        return str(error)
    found = sorted(repr(record) for batch in batches for record in batch)
    ends = [(batch.header.start_ns, batch.end) for batch in batches if batch.end]
    return found, ends, recording.complete, recording.problems


def has_summary(path):
    with open(path, "rb") as file:
        return summary.read(file.fileno()) is not None


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(rotation, "MAX_FILE_WRITES", 25)


@pytest.mark.parametrize("seed", range(4))
def test_every_question_has_the_same_answer_with_and_without_the_index(tmp_path, small_files, seed):
    packed = history.write_packed(tmp_path / "packed", story(seed))
    plain = history.write_packed(tmp_path / "plain", story(seed), pack=False)
    assert all(map(has_summary, packed.iterdir())) and not any(map(has_summary, plain.iterdir()))
    for folder in (packed, plain) * (seed % 2):
        min(folder.iterdir()).unlink()
    assert list(tracer.read(packed)) == list(tracer.read(plain))
    rng = random.Random(seed)
    questions = [{"around": what} for what in ("stall", "reset", "vm-fault")]
    questions += [{"since": -100}, {"until": 100}, {"jobs": "a"}, {"jobs": "b", "around": "stall"}]
    questions += [{"pids": 12, "around": "stall"}, {"pids": 1, "around": "vm-fault"}]
    questions += [{"since": s, "until": s + 200} for s in rng.sample(range(LENGTH_S), 6)]
    for question in questions:
        assert answer(packed, **question) == answer(plain, **question), question


@pytest.fixture(scope="module")
def hours(tmp_path_factory):
    made = history.batches("node1", 9, each_second=False)
    return history.write_packed(tmp_path_factory.mktemp("history") / "node1", made)


def test_a_question_about_a_minute_reads_only_the_files_near_it(hours, monkeypatch):
    opened, start = [], parser.Parser.__init__
    monkeypatch.setattr(
        parser.Parser,
        "__init__",
        lambda s, name, **k: (opened.append(name), start(s, name, **k))[1],
    )
    for question in {"around": "reset"}, {"since": -60}, {"until": 60}, {"around": "4h"}:
        opened.clear()
        assert list(tracer.read(hours, **question).records(records.Stall))
        assert len(opened) == 1 < len(os.listdir(hours)) // 2


def test_a_damaged_or_stale_index_changes_no_answer(hours, tmp_path):
    right = answer(hours, around="reset")
    folder = shutil.copytree(hours, tmp_path / "copy")
    paths = sorted(folder.iterdir())
    for path, position in zip(paths, [0, 5, 40, 200], strict=False):
        data = bytearray(path.read_bytes())
        data[position] ^= 0x21
        path.write_bytes(data)

    def split(path):
        data = path.read_bytes()
        place = data.index(data[:4], 1)
        return data[:place], data[place:]

    paths[-1].write_bytes(split(paths[-2])[0] + split(paths[-1])[1])
    assert list(map(has_summary, paths)) == [False] * 4 + [True] * (len(paths) - 5) + [False]
    assert answer(folder, around="reset") == right


async def test_a_recorder_packs_what_an_earlier_one_left_while_it_runs(tmp_path, small_files):
    host = history.folders.host_name()
    folder = history.write_packed(tmp_path / "flight", story(0), host=host, pack=False)
    paths, before = sorted(folder.iterdir()), answer(folder)
    paths[0].chmod(0o640)
    size_bytes = sum(path.stat().st_size for path in paths)
    sink = sinks.FlightRecorder(folder)
    reader = iter(tracer.read(*paths))
    first = next(reader)
    async with feeding(sink) as feed:
        feed.send_nowait([records.Unknown(time_ns=0, text="live")])
        await until(lambda: sink.statistics().packed_files == len(paths))
    max(folder.iterdir()).unlink()
    assert sorted(map(repr, [first, *reader])) == before[0]
    assert (answer(folder), sorted(folder.iterdir())) == (before, paths)
    assert sum(path.stat().st_size for path in paths) < size_bytes / 2
    assert paths[0].stat().st_mode & 0o777 == 0o640


def test_a_damaged_or_unfinished_file_is_left_as_it_is(tmp_path, small_files):
    folder = history.write_packed(tmp_path / "flight", story(0), pack=False)
    cut, flipped, sound = sorted(folder.iterdir())[:3]
    cut.write_bytes(cut.read_bytes()[:-3])
    flipped.write_bytes(flipped.read_bytes()[:900] + b"\xff" * 9 + flipped.read_bytes()[909:])
    before = cut.read_bytes(), flipped.read_bytes()
    history.write_packed(folder, [])
    assert (cut.read_bytes(), flipped.read_bytes(), has_summary(sound)) == (*before, True)


_KILLED_WHILE_PACKING = """
import os, signal, sys
from support import history
from tracer.files import outputs

def die(*arguments, **options):
    if sys.argv[2] == "write_all":
        if not arguments[1]:
            return
        os.write(arguments[0], arguments[1][:100])
    os.kill(os.getpid(), signal.SIGKILL)

setattr(outputs if sys.argv[2] == "write_all" else os, sys.argv[2], die)
history.write_packed(sys.argv[1], [])
"""


@pytest.mark.parametrize("call", ["write_all", "replace"])
def test_a_kill_in_the_middle_of_packing_loses_nothing(tmp_path, small_files, call):
    folder = history.write_packed(tmp_path / "flight", story(1), pack=False)
    before, names = answer(folder), set(os.listdir(folder))
    done = subprocess.run([sys.executable, "-c", _KILLED_WHILE_PACKING, folder, call], cwd=TESTS)
    assert done.returncode == -signal.SIGKILL
    assert answer(folder) == before
    history.write_packed(folder, [])
    assert (answer(folder), set(os.listdir(folder))) == (before, names)


# The command has one thread when it forks, but pytest has more. Python 3.12 warns of that.
forks_workers = pytest.mark.filterwarnings("ignore:.*is multi-threaded:DeprecationWarning")


@forks_workers
def test_several_cores_give_the_same_report_as_one(tmp_path, monkeypatch):
    for host in "abc":
        made = history.batches(host, 1, each_second=False)
        history.write_packed(tmp_path, made, host=host)
    (tmp_path / "flight.c.00000009.20260101T000000Z.msgpack.zst").write_bytes(bytes(99))
    monkeypatch.setattr(inputs, "PARALLEL_BYTES", 0)
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: (forks.append(1), fork())[1])

    def report(workers, **options):
        opened = Inputs([tmp_path], Selection.of(**options), workers=workers)
        return attrs.asdict(analyse(opened, by="job")), opened.warnings

    for options in {}, {"since": 600, "hosts": ["b", "c"]}:
        assert report(2, **options) == report(1, **options)
    assert len(forks) == 4


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    for host in "ab":
        history.write_packed(tmp_path, history.batches(host, 6, each_second=False), host=host)
    monkeypatch.setattr(inputs, "PARALLEL_BYTES", 0)
    return tmp_path


@forks_workers
def test_every_record_comes_through_the_workers_unchanged(two_nodes):
    def by_host(workers):
        found = {}
        for batch in Inputs([two_nodes], workers=workers):
            found.setdefault(batch.header.host, []).extend(batch)
        return found

    assert by_host(2) == by_host(1)


@forks_workers
def test_a_worker_that_is_killed_half_way_through_a_batch_is_reported(two_nodes):
    batches = Inputs([two_nodes], workers=2).batches()
    next(batches)
    multiprocessing.active_children()[0].kill()
    with pytest.raises(InputError, match="was killed"):
        list(batches)
    assert multiprocessing.active_children() == []


def test_the_index_does_not_keep_a_freed_buffer_alive(tmp_path, small_files):
    memory = {"pid": 1, "tid": 1, "address": 4096}
    found = [
        records.Process(time_ns=START, pid=1),
        records.Allocation(time_ns=START + S, size_bytes=1, memory="device", **memory),
        records.Free(time_ns=START + 2 * S, **memory),
        *(
            records.HostActivity(time_ns=START + n * 60 * S, interval_ns=S, vmstat={})
            for n in range(1, 99)
        ),
    ]
    header = history.header("node1")
    made = [Batch([record], header=header) for record in found]
    made.append(Batch(header=header, end=End(time_ns=START + 6000 * S)))
    with tracer.read(history.write_packed(tmp_path / "packed", made), since=-100) as recording:
        assert [each.kind for each in recording.records(records.Process, records.Allocation)] == [
            "process"
        ]
