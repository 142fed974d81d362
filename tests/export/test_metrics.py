"""The series that Prometheus gets, and the sink that serves them."""

import socket

import attrs
import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

import tracer
from support.fleet import (
    HOSTILE,
    check_cancellation_leaks_nothing,
    faults,
    feeding,
    free_port,
    get,
    reset,
    stall,
    until,
)
from support.recordings import GPU0, GPU1, header
from tracer import Batch, End, records, sinks
from tracer.clock import now_ns
from tracer.sinks import metrics, series_table
from tracer.sinks.series import PATIENCE_NS, Series
from tracer.sinks.series_table import KEEP_NS

CHEAP = {"kinds": ["queue_evict", "queue_restore", "reset_start"], "coverage": "all"}
S = 10**9


def process(pid=7, **fields):
    return records.Process(time_ns=0, pid=pid, **fields or {"job": "4242"})


def parse(text):
    return [s for family in text_string_to_metric_families(text) for s in family.samples]


def values(samples, name, *labels):
    """One family, by these labels."""
    chosen = [sample for sample in samples if sample.name == name]
    found = {" ".join(s.labels[label] for label in labels): s.value for s in chosen}
    assert len(found) == len(chosen)
    return found


def scrape(folded, now=PATIENCE_NS, time_ns=None):
    return parse(metrics._render(folded.snapshot(now, lambda _: time_ns)).decode())


def fold(*events, max_jobs=32, **fields):
    folded = Series(max_jobs)
    folded.add(Batch(events, header=header(**fields)), 0)
    return folded


def migration(source, target, size_bytes):
    route = {"src_gpu_id": source, "dst_gpu_id": target, "size_bytes": size_bytes}
    return records.MigrateStart(time_ns=1, pid=7, address=0, trigger="prefetch", **route)


def test_every_figure_is_labelled_by_gpu_and_job():
    (outer, last), (inner, first) = stall(0, 3 * 10**9), stall(10**9, 2 * 10**9)
    moves = migration(0, GPU0, 4096), migration(0, GPU0, 4096), migration(GPU1, 0, 1 << 21)
    got = scrape(fold(process(), outer, inner, first, last, *faults(0, 5), *moves, reset()))
    where = "host", "job_id", "gpu_id"
    assert values(got, "kfd_stalls_total", *where) == {f"node1 4242 {GPU0}": 1}
    assert values(got, "kfd_stall_seconds_total", *where) == {f"node1 4242 {GPU0}": 3}
    assert values(got, "kfd_page_faults_total", *where) == {f"node1 4242 {GPU0}": 5}
    assert values(got, "kfd_migrated_bytes_total", "gpu_id", "direction") == {
        f"{GPU0} to_gpu": 8192,
        f"{GPU1} to_host": 1 << 21,
    }
    assert values(got, "kfd_resets_total", "gpu_id") == {str(GPU0): 1}


def test_what_is_traced_starts_at_zero_and_the_rest_has_no_series():
    got = scrape(fold(process(), settings={"kfd": CHEAP}))
    zeros = {str(GPU0): 0, str(GPU1): 0}
    assert values(got, "kfd_stall_seconds_total", "gpu_id") == zeros
    assert values(got, "kfd_resets_total", "gpu_id") == zeros
    assert not {"kfd_page_faults_total", "kfd_migrated_bytes_total"} & {s.name for s in got}
    blind = scrape(fold(process(), settings={"kfd": None}))
    assert values(blind, "kfd_tracer_info", "coverage") == {"none": 1}
    assert not [s for s in blind if "gpu_id" in s.labels or s.labels.get("where") == "driver"]


def test_the_drivers_loss_is_never_given_as_zero_records():
    losses = [
        records.Lost(time_ns=1, where="driver"),
        records.Lost(time_ns=1, where="sink", count=9),
    ]
    got = scrape(fold(*losses, settings={"kfd": CHEAP}))
    assert values(got, "kfd_loss_gaps_total", "where") == {"driver": 1, "sink": 1}
    assert values(got, "kfd_lost_records_total", "where") == {"sink": 9}


@pytest.mark.parametrize(
    ("ending", "seconds"),
    [
        (stall(0, 9 * 10**9)[1], 8),
        (records.ProcessExit(time_ns=21 * 10**9, pid=7), 20),
        # As in the report: the driver stops the queues of every process that is exiting.
        (records.ProcessExit(time_ns=7 * 10**9, pid=7), 0),
        (records.Lost(time_ns=0, where="driver"), 0),
    ],
)
def test_an_open_stall_has_an_age_until_it_ends(ending, seconds):
    folded, one = Series(32), header(settings={"kfd": CHEAP})
    folded.add(Batch([process(), stall(10**9, 0)[0]], header=one), 0)
    got = scrape(folded, time_ns=5 * 10**9)
    assert values(got, "kfd_open_stall_age_seconds", "gpu_id") == {str(GPU0): 4, str(GPU1): 0}
    folded.add(Batch([ending], header=one), 0)
    got = scrape(folded, time_ns=30 * S)
    assert values(got, "kfd_open_stall_age_seconds", "gpu_id")[str(GPU0)] == 0
    assert values(got, "kfd_stall_seconds_total", "gpu_id")[str(GPU0)] == seconds


def test_events_wait_to_learn_their_job_and_a_reused_pid_is_another():
    folded, one = Series(32), header()
    gone = records.ProcessExit(time_ns=0, pid=7)
    heir = records.Process(time_ns=2 * S, pid=7, name="heir", start_ns=S)
    for events in faults(0, 2), [process(), gone], faults(10**6, 3), [heir]:
        folded.add(Batch([*events], header=one), 0)
    folded.add(Batch(faults(0, 1, pid=99), header=one), 0)
    got = values(scrape(folded), "kfd_page_faults_total", "job_id")
    assert got == {"4242": 2, "heir": 3, "unknown": 1}


def test_a_pid_that_is_reused_within_one_batch_is_charged_to_each_job():
    heir = records.Process(time_ns=S, pid=7, job="heir", start_ns=S)
    gone = records.ProcessExit(time_ns=S // 2, pid=7)
    events = [process(), *faults(0, 2), *stall(10, 20), gone, heir, *faults(2 * 10**6, 3)]
    got = scrape(fold(*events, *stall(3 * S, 5 * S)))
    assert values(got, "kfd_page_faults_total", "job_id") == {"4242": 2, "heir": 3}
    assert values(got, "kfd_stall_seconds_total", "job_id") == {"4242": 1e-8, "heir": 2}


def test_a_stall_whose_end_was_lost_and_a_lone_end_of_a_reset_count():
    lost = records.Lost(time_ns=2 * S, where="driver")
    ended = records.ResetEnd(time_ns=3 * S, gpu_id=GPU1, sequence=4)
    got = scrape(fold(process(), stall(S, 0)[0], lost, ended))
    assert values(got, "kfd_stalls_total", "gpu_id") == {str(GPU0): 1}
    assert values(got, "kfd_resets_total", "gpu_id") == {str(GPU1): 1}


def test_traces_of_one_boot_that_overlap_count_once():
    folded = Series(32)
    for delay_ns in range(8):
        events = [process(), *stall(S, 3 * S), *faults(0, 5), reset(4 * S + delay_ns)]
        folded.add(Batch(events, header=header(boot_id="one")), 0)
    got = scrape(folded)
    names = "stalls", "stall_seconds", "page_faults", "resets", "incidents"
    assert [values(got, f"kfd_{name}_total")[""] for name in names] == [1, 2, 5, 1, 1]


def test_what_a_gpu_cannot_send_and_an_uncovered_worker_have_no_zero():
    gpus = tracer.Gpu(gpu_id=1, architecture="gfx1030"), tracer.Gpu(gpu_id=2, architecture="gfx942")
    driver = {"kinds": ["queue_evict", "vm_fault", "throttle"], "coverage": "process"}
    found = process(7, name="main", covered=True), process(8, name="worker", covered=False)
    got = scrape(fold(*found, gpus=gpus, pid=7, settings={"kfd": driver}))
    assert values(got, "kfd_vm_faults_total", "gpu_id") == {"2": 0}
    assert values(got, "kfd_throttle_events_total", "gpu_id") == {"2": 0}
    assert {sample.labels.get("job_id") for sample in got} == {None, "main"}


def test_each_stall_is_charged_to_its_cause_once_however_many_gpus_report_it():
    def cause(time_ns, name):
        return records.StallCause(time_ns=time_ns, pid=7, cause=name, culprit_pid=41)

    settings = {"kfd": CHEAP, "causes": {"method": "kprobes"}}
    folded, one = Series(32), header(settings=settings)
    both = [*stall(S, 3 * S), *stall(S + 10, 3 * S, gpu_id=GPU1)]
    events = [process(), cause(S - 10, "compaction"), *sorted(both, key=lambda e: e.time_ns)]
    late = [*stall(4 * S, 5 * S)], [cause(4 * S - 10, "madvise")], [*stall(6 * S, 10 * S)]
    for each in events, *late:
        folded.add(Batch(each, header=one), 0)
    got = values(scrape(folded, time_ns=60 * S), "kfd_stall_cause_seconds_total", "cause")
    assert {name: seconds for name, seconds in got.items() if seconds} == {
        "compaction": 2,
        "madvise": 1,
        "unproven": 4,
    }
    assert got["reclaim"] == 0
    without_probes = scrape(fold(process(), settings={"kfd": CHEAP}))
    assert values(without_probes, "kfd_stall_cause_seconds_total", "cause") == {"unproven": 0}


def test_an_incident_in_the_kernel_log_is_counted_and_dated_with_its_gpu():
    text = "amdgpu 0000:0a:00.0: amdgpu: MES failed to respond to msg=REMOVE_QUEUE"
    line = records.KernelLog(time_ns=5 * S, text=text)
    settings = {"kfd": CHEAP, "context": {"kernel_log": True}}
    got = scrape(fold(line, settings=settings))
    counts = values(got, "kfd_incidents_total", "incident")
    assert (counts["scheduler-hang"], counts["ring-timeout"], sum(counts.values())) == (1, 0, 1)
    dated = values(got, "kfd_last_incident_timestamp_seconds", "incident", "pci_address", "fatal")
    assert dated == {"scheduler-hang 0000:0a:00.0 true": 1_800_000_005}
    without_the_log = scrape(fold(settings={"kfd": CHEAP}))
    assert values(without_the_log, "kfd_incidents_total", "incident") == {"gpu-reset": 0}


def test_jobs_past_the_bound_share_a_label_and_the_sum_holds():
    events = [r for n in range(1, 500) for r in (process(n, job=f"j{n}"), *faults(0, 2, pid=n))]
    got = values(scrape(fold(*events, max_jobs=3)), "kfd_page_faults_total", "job_id")
    assert got == {"j1": 2, "j2": 2, "j3": 2, "other": 2 * 496}


def test_hosts_gpus_and_places_of_loss_are_bounded_too(monkeypatch):
    for name, value in {"MAX_HOSTS": 4, "MAX_GPUS": 8, "MAX_SERIES": 40}.items():
        monkeypatch.setattr(series_table, name, value)
    folded = Series(32)
    for host in range(20):
        events = [records.ResetStart(time_ns=n * 60 * S, gpu_id=n, sequence=n) for n in range(100)]
        events += [records.Lost(time_ns=0, where=str(n)) for n in range(100)]
        folded.add(Batch(events, header=header(host=str(host))), 0)
    got = scrape(folded)
    assert len(got) < 150
    assert sum(s.value for s in got if s.name == "kfd_resets_total") == 2000


def test_series_outlive_their_job_and_their_trace_only_for_a_while():
    folded, one = Series(32), header(settings={"kfd": CHEAP})
    gone = records.ProcessExit(time_ns=0, pid=7)
    folded.add(Batch([process(), process(8, name="idle"), gone], header=one), 0)

    def jobs(now):
        return {sample.labels.get("job_id") for sample in scrape(folded, now)}

    assert jobs(KEEP_NS) == {None, "4242", "idle"}
    assert jobs(KEEP_NS + 1) == {None, "idle"}
    folded.add(Batch(header=one, end=End(time_ns=0)), 2 * KEEP_NS)
    got = scrape(folded, 2 * KEEP_NS)
    assert values(got, "kfd_tracer_up", "host") == {"node1": 0}
    assert not values(got, "kfd_open_stall_age_seconds")
    assert (jobs(4 * KEEP_NS), folded.table.size) == (set(), 0)


def test_hostile_names_stay_text_and_simulation_is_labelled():
    got = scrape(fold(process(name=HOSTILE * 9), *faults(0, 1), host=HOSTILE, simulated=True))
    (sample,) = (s for s in got if s.name == "kfd_page_faults_total")
    assert set(sample.labels) == {"host", "job_id", "gpu_id", "simulated"}
    assert sample.labels["host"] == r'a"b\c\n\x1b[2J{x="1"} *.>\r\u202e<b>\udcff'
    assert len(sample.labels["job_id"]) == series_table.MAX_LABEL
    assert {s.labels["simulated"] for s in got} == {"true"}


def ask(port, request):
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(request)
        return client.makefile("rb").read()


async def test_it_serves_on_loopback_whatever_other_clients_do():
    sink = sinks.Metrics(0)
    async with feeding(sink) as feed:
        await feed.send([process(), stall(now_ns() - 10**9, 0)[0]])
        with open("/proc/net/tcp") as table:
            assert f"0100007F:{sink.port:04X} 00000000:0000 0A" in table.read()
        idle = [await trio.open_tcp_stream("127.0.0.1", sink.port) for _ in range(40)]
        for request, answer in [
            (b"\x16\x03\x01\r\n\r\n", b"HTTP/1.1 400 "),
            (b"GET /other HTTP/1.1\r\n\r\n", b"HTTP/1.1 404 "),
            (b"HEAD /metrics?a=b HTTP/1.0\n\n", b"HTTP/1.1 200 "),
        ]:
            assert (await trio.to_thread.run_sync(ask, sink.port, request)).startswith(answer)
        got = parse(await trio.to_thread.run_sync(get, sink.port))
        assert 1 < values(got, "kfd_open_stall_age_seconds", "job_id")["4242"] < 100
        assert await idle[0].receive_some() == b""
        for stream in idle:
            await stream.aclose()
    assert get(sink.port) is None


async def test_a_textfile_is_readable_survives_its_folder_going_and_ends_final(tmp_path, caplog):
    path = tmp_path / "metrics" / "kfd-tracer.prom"
    path.parent.mkdir()
    async with feeding(sinks.Metrics(textfile=path, interval=0.02)) as feed:
        await feed.send([reset()])
        await until(lambda: values(parse(path.read_text()), "kfd_resets_total") == {"": 1})
        path.parent.rename(tmp_path / "away")
        await until(lambda: caplog.messages)
        path.parent.mkdir()
        await feed.send([attrs.evolve(reset(3600 * S), sequence=2)])
    got = parse(path.read_text())
    assert (values(got, "kfd_resets_total"), values(got, "kfd_tracer_up")) == ({"": 2}, {"": 0})
    assert (list(path.parent.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o644)
    assert ["cannot write metrics" in message for message in caplog.messages] == [True]


async def test_a_port_in_use_or_a_missing_folder_stops_the_start(tmp_path):
    async with feeding(first := sinks.Metrics(0)):
        with pytest.raises(tracer.OutputError, match="choose another port"):
            async with feeding(sinks.Metrics(first.port)):
                pass
    with pytest.raises(tracer.OutputError, match="check the path"):
        async with feeding(sinks.Metrics(free_port(), textfile=tmp_path / "no" / "a.prom")):
            pass


async def test_cancellation_leaks_nothing(tmp_path):
    async def run():
        async with feeding(sinks.Metrics(0, textfile=tmp_path / "a.prom")) as feed:
            await feed.send([reset()])

    await check_cancellation_leaks_nothing(run, range(1, 70))
