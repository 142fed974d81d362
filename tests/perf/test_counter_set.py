"""The lifecycle on the real kernel; contention and the AMD PMUs on a model of one."""

import errno
import gc
import mmap
import subprocess
import sys
import threading

import pytest

from support import perf
from tracer import UnavailableError
from tracer.perf import CounterSet
from tracer.records import Counter

LINKS = [f"amdgpu_1/xgmi_link{k}_data_outbound/" for k in range(6)]
IOMMU = [f"amd_iommu_0/csource={n}/" for n in (1, 2, 3)]


def fault(pages):
    with mmap.mmap(-1, pages * perf.PAGE) as region:
        region[:: perf.PAGE] = bytes(pages)


def faults(counters):
    return counters.query()["page-faults"].value


@pytest.fixture
def counters():
    perf.need_perf_events()
    before = perf.perf_holdings()
    yield (made := CounterSet("{page-faults,task-clock},minor-faults"))
    made.release()
    assert perf.perf_holdings() == before


def test_the_whole_lifecycle(counters):
    assert counters.names == ("page-faults", "task-clock", "minor-faults")
    assert perf.perf_holdings()[0] == 0
    with counters:
        assert faults(counters) is None
        fault(5000)
        counters.start()
        fault(1000)
        counters.stop()
        first = counters.query()
        assert 1000 <= first["page-faults"].value < 1500
        assert 1000 <= first["minor-faults"].value < 1500
        assert first["task-clock"].value > 0
        fault(1000)
        assert faults(counters) == first["page-faults"].value
        counters.start()
        fault(1000)
        again = counters.query()["page-faults"]
        assert 1000 <= again.delta == again.value - first["page-faults"].value < 1500
    assert perf.perf_holdings()[0] == 0


def test_threads_that_exist_and_that_come_later_are_counted(counters):
    go = threading.Event()
    early = threading.Thread(target=lambda: go.wait() and fault(1000))
    early.start()
    with counters:
        counters.start()
        go.set()
        (late := threading.Thread(target=fault, args=[2000])).start()
        early.join()
        late.join()
        assert 3000 <= faults(counters) < 3500


def test_start_and_query_need_acquire(counters):
    for step in counters.start, counters.query:
        with pytest.raises(ValueError, match="not acquired"):
            step()


def test_a_second_release_leaves_the_next_holder_of_those_descriptors_alone(counters):
    with counters:
        counters.acquire()
    with CounterSet("page-faults") as other:
        other.start()
        counters.stop()
        counters.release()
        fault(100)
        assert faults(other) >= 100


def test_an_exception_or_a_forgotten_set_releases(counters):
    with pytest.raises(KeyError), counters:
        counters.start()
        raise KeyError
    CounterSet("page-faults").acquire()
    gc.collect()
    assert perf.perf_holdings()[0] == 0


def test_a_launched_program_gets_no_descriptor(counters):
    with counters:
        listing = subprocess.check_output(["ls", "-l", "/proc/self/fd"], close_fds=False, text=True)
    assert "perf_event" not in listing


def test_a_forked_child_that_leaves_the_block_does_not_stop_the_parents_counters():
    perf.need_perf_events()
    script = """
import mmap, os, tracer
with tracer.perf.CounterSet("page-faults") as counters:
    counters.start()
    if os.fork():
        os.wait()
        counters.query()
        mmap.mmap(-1, 500 * mmap.PAGESIZE)[:: mmap.PAGESIZE] = bytes(500)
        print(counters.query()["page-faults"].delta)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) >= 500


def test_a_killed_holder_leaves_nothing_behind():
    perf.need_perf_events()
    script = """
import tracer
counters = tracer.perf.CounterSet("page-faults", exclusive=True)
counters.acquire(), counters.start(), print(flush=True), input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"\n"
        # All that it holds is descriptors, which the kernel takes back.
        with open(f"/proc/{holder.pid}/maps") as maps:
            assert "/dev/shm" not in maps.read()
        holder.kill()
    with CounterSet("page-faults", exclusive=True) as counters:
        counters.start()
        fault(100)
        assert faults(counters) >= 100


def test_another_process(workload):
    with perf.waiting(workload, 1000, "threads=3") as job:
        counters = CounterSet("page-faults", pid=job.pid)
        with counters:
            counters.start()
            job.communicate()
            assert 3000 <= faults(counters) < 3200
    with pytest.raises(UnavailableError, match=f"there is no process {job.pid}"):
        counters.acquire()


def test_the_whole_machine(workload):
    perf.need_privilege()
    with CounterSet("page-faults", all_processes=True) as counters:
        job = subprocess.Popen([workload, "5000", "wait"], stdin=subprocess.PIPE)
        counters.start()
        job.communicate()
        assert faults(counters) >= 5000


def test_the_real_kernels_refusal_of_one_gives_back_the_others():
    perf.need_perf_events()
    with pytest.raises(UnavailableError, match=r"cannot count software/config=99/: .*check its"):
        CounterSet("page-faults,software/config=99/").acquire()
    assert perf.perf_holdings()[0] == 0


@pytest.mark.parametrize("options", [{"pid": 0}, {"pid": -1}, {"pid": 1, "all_processes": True}])
def test_a_wrong_target(options):
    with pytest.raises(ValueError, match=r"pid|process id"):
        CounterSet("page-faults", **options)


def test_a_set_over_the_limit_is_refused_before_anything_opens(kernel):
    with pytest.raises(ValueError, match="amdgpu_1 can run 4 counters at once, not 6"):
        CounterSet(LINKS, exclusive=True)
    with pytest.raises(ValueError, match="not 5"):
        CounterSet("{" + ",".join(LINKS[:5]) + "}")
    shared = [f"amdgpu_{block}/instance={n}/" for block in ("0", "df_0") for n in range(3)]
    with pytest.raises(ValueError, match="amdgpu_0 can run 4"):
        CounterSet(shared, exclusive=True)
    assert not kernel.events


def test_devices_are_opened_once_for_each_cpu_in_their_mask(kernel):
    with CounterSet([LINKS[0], "amd_iommu/mem_trans_total/", "power/energy-pkg/"]) as counters:
        places = [(event.type, event.pid, event.cpu) for event in kernel.live()]
        assert places == [(32, -1, 0), (20, -1, 0), (21, -1, 0), (40, -1, 0), (40, -1, 1)]
        counters.start()
        kernel.run(1000, 2**32)
        energy = counters.query()["power/energy-pkg/"]
    assert (energy.value, energy.estimate, energy.unit) == (2**33, 2.0, "Joules")


def test_acquire_is_all_or_nothing(kernel):
    kernel.refuse["open", 3] = errno.EBUSY
    with pytest.raises(UnavailableError, match="csource=3/: another program has the PMU"):
        CounterSet(IOMMU).acquire()
    assert len(kernel.events) == 2
    assert not kernel.live()


def test_start_is_all_or_nothing(kernel):
    kernel.refuse["enable", 3] = errno.EIO
    with CounterSet(IOMMU) as counters:
        with pytest.raises(UnavailableError, match="cannot start amd_iommu_0/csource=3/"):
            counters.start()
        assert [event.on for event in kernel.live()] == [False] * 3
        assert {reading.value for reading in counters.query().values()} == {None}


def test_stop_goes_on_past_a_failure(kernel):
    kernel.refuse["disable", 1] = errno.EIO
    with CounterSet(IOMMU) as counters:
        counters.start()
        with pytest.raises(UnavailableError, match="cannot stop"):
            counters.stop()
        assert [event.on for event in kernel.live()] == [True, False, False]
    assert not kernel.live()


def test_exclusive_use_fails_while_the_counters_are_taken(kernel):
    with CounterSet(LINKS[3:], exclusive=True) as second:
        with CounterSet(LINKS[:3], exclusive=True) as first:
            first.start()
            kernel.events = dict(reversed(kernel.events.items()))  # the first to start keeps them
            with pytest.raises(UnavailableError, match="amdgpu_1 PMU's counters are taken"):
                second.start()
            assert sum(event.on for event in kernel.live()) == 3
        second.start()
        kernel.run(1000, 7)
        assert [reading.value for reading in second.query().values()] == [7] * 3


def test_a_pinned_counter_that_is_lost_later_is_an_error_and_not_a_zero(kernel):
    with CounterSet(LINKS[:2], exclusive=True) as counters:
        counters.start()
        kernel.slots = 1
        kernel.run(1000, 7)
        with pytest.raises(UnavailableError, match=r"link1.*taken"):
            counters.query()


def test_multiplexed_counts_stay_raw_and_can_be_scaled(kernel):
    with CounterSet(LINKS) as counters:
        counters.start()
        kernel.run(3000, 600)
        reading = counters.query()[LINKS[5]]
    assert (reading.value, reading.enabled_ns, reading.running_ns) == (400, 3000, 2000)
    assert (reading.multiplexed, reading.estimate) == (True, 600)


def test_a_counter_that_never_ran_is_unknown(kernel):
    with CounterSet(LINKS[0]) as counters:
        counters.start()
        found = []
        for kernel.slots in 0, 4, 0:
            kernel.run(1000, 50)
            reading = counters.query()[LINKS[0]]
            found.append((reading.value, reading.delta, reading.estimate))
    assert found == [(None, None, None), (50, 50, 100), (50, None, 150)]
    assert Counter(time_ns=0, name="x", value=0, enabled_ns=5, running_ns=0).estimate is None


def test_reading_an_iommu_again_does_not_count_twice(kernel):
    with CounterSet(IOMMU[0]) as counters:
        counters.start()
        totals = []
        for _ in range(3):
            kernel.run(1000, 10)
            totals.append(counters.query()[IOMMU[0]].value)
        counters.stop()
        counters.query()
        assert not kernel.live()[0].on
    assert totals == [10, 20, 30]
