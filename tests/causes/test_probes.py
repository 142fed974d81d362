"""The parts between a ring's bytes and a record, on constructed input. test_vm has the real."""

import random
import struct
from collections import Counter

import hypothesis
import pytest
from hypothesis import strategies as st

from support.report import MS, US, S
from tracer import Batch
from tracer import records as r
from tracer.perf import decoder
from tracer.perf.probes import driver_loss, hits, kernel_symbols, mechanisms, task_names
from tracer.perf.probes.btf import Btf
from tracer.perf.probes.evictions import Eviction, Evictions
from tracer.perf.probes.hits import Hit, Point, UserState
from tracer.perf.probes.victims import Victims

SVM, USERPTR, TTM = range(3)
KERNEL = 0xFFFFFFFF81000000
FUNCTIONS = [
    *("do_madvise.part.0", "kcompactd", "amdgpu_flush", "amdgpu_bo_move", "worker_thread"),
    *("amdgpu_hmm_invalidate_hsa", "svm_range_restore_work", "do_wp_page", "ttm_bo_evict"),
]


@pytest.mark.parametrize(
    ("stack", "cause"),
    [
        ("try_to_migrate_one migrate_pages compact_zone khugepaged", "compaction"),
        ("shrink_lruvec try_to_free_pages faultin_page_range do_madvise", "reclaim"),
        ("try_to_unmap_one shrink_folio_list reclaim_pages do_madvise", "madvise"),
        ("try_to_unmap_one shrink_folio_list reclaim_pages kdamond_fn", "reclaim"),
        ("collapse_huge_page madvise_collapse __x64_sys_madvise", "madvise"),
        ("migrate_pages migrate_misplaced_folio do_numa_page exc_page_fault", "numa_balancing"),
        ("migrate_pages __do_sys_mbind", "move_pages"),
        ("migrate_pages do_migrate_range offline_pages __x64_sys_write", "move_pages"),
        ("migrate_pages some_kernel_thread kthread", "unknown"),
        ("unmap_vmas do_vmi_align_munmap.constprop.0 __do_sys_brk", "brk"),
        ("unmap_vmas do_vmi_munmap move_vma", "mremap"),
        ("unmap_vmas vms_clear_ptes mmap_region __x64_sys_mmap", "munmap"),
        ("copy_page_range.isra.0 __do_sys_clone3", "fork"),
        ("unmap_vmas exit_mmap begin_new_exec", "exit"),
        ("unmap_mapping_range shmem_fallocate __x64_sys_fallocate", "unknown"),
        ("", "unknown"),
    ],
)
def test_a_stack_is_classified_by_its_mechanism(stack, cause):
    assert mechanisms.classify(tuple(stack.split())) == cause


@pytest.fixture
def symbols(tmp_path, monkeypatch):
    lines = [f"{KERNEL + 4096 * n:x} t {name}\n" for n, name in enumerate(FUNCTIONS)]
    lines += [f"{KERNEL - 4096 * n:x} t twice\t[{name}]\n" for n, name in [(1, "a"), (2, "b")]]
    (tmp_path / "kallsyms").write_text("".join(reversed(lines)))
    monkeypatch.setattr(kernel_symbols, "KALLSYMS", str(tmp_path / "kallsyms"))
    return kernel_symbols.KernelSymbols()


def chain(*functions):
    addresses = [KERNEL + 4096 * FUNCTIONS.index(name) + 8 for name in functions]
    return struct.pack(f"={len(addresses) + 1}Q", 2**64 - 128, *addresses)


def test_kernel_addresses_become_names(symbols):
    assert symbols.names(chain(*FUNCTIONS)) == tuple(FUNCTIONS)
    # The first is an instruction, and the others are return addresses.
    edges = struct.pack("=4Q", KERNEL + 4096, KERNEL + 4096, KERNEL, KERNEL + (1 << 30))
    assert symbols.names(edges) == ("kcompactd", "do_madvise.part.0", "twice", "?")
    assert symbols.copies_of("twice") == ["a:twice", "b:twice"]
    assert (symbols.copies_of("kcompactd"), symbols.copies_of("compactd")) == (["kcompactd"], [])


def hit(time_ns, point, pid, *functions, arguments=(), fields=b"", program=True):
    user = UserState({}, b"") if program else None
    return Hit(time_ns, point, pid, pid, chain(*functions), arguments, fields, user)


def evicting(time_ns, pid, function, *, victim=42, trigger=USERPTR, gpus=(1, 2)):
    return [
        hit(time_ns + gpu, Point.EVICTION, pid, function, arguments=(gpu, victim, trigger))
        for gpu in gpus
    ]


def evictions_of(symbols, *found):
    return list(filter(None, map(Evictions(symbols).add, found)))


def test_the_hits_for_all_gpus_are_one_eviction(symbols):
    found = evictions_of(
        symbols,
        *evicting(0, 7, "kcompactd"),
        *evicting(MS, 7, "kcompactd"),
        *evicting(2 * MS, 7, "kcompactd", victim=43, gpus=[3]),
        *evicting(3 * MS, 8, "do_madvise.part.0", victim=0xFFFF888000001000, trigger=SVM),
    )
    assert [(e.time_ns, e.victim, e.trigger, e.cause, e.culprit.pid) for e in found] == [
        (1, 42, "userptr", "compaction", 7),
        (MS + 1, 42, "userptr", "compaction", 7),
        (2 * MS + 3, 43, "userptr", "compaction", 7),
        (3 * MS + 1, None, "svm", "madvise", 8),
    ]


MOVE = hit(0, Point.MOVE, 9, "amdgpu_bo_move", arguments=(0, 1, 0))
PLAIN_MOVE = hit(US, Point.MOVE, 10, "amdgpu_bo_move", arguments=(0, 0x100, 0))
SCHEDULER = hit(MS, Point.WAIT, 5, "worker_thread", program=False)


@pytest.mark.parametrize(
    ("before", "cause", "culprit"),
    [
        ([MOVE, PLAIN_MOVE, SCHEDULER], "vram", 9),
        ([hit(MS, Point.WAIT, 11, "amdgpu_bo_move")], "vram", 11),
        ([MOVE, hit(MS, Point.WAIT, 12, "amdgpu_flush")], "descriptor_close", 12),
        ([MOVE, hit(MS, Point.WAIT, 13, "do_wp_page")], "unknown", 13),
        ([MOVE._replace(time_ns=-5 * S), SCHEDULER], "unknown", 5),
        ([], "unknown", 6),
    ],
)
def test_for_ttm_the_culprit_is_not_the_worker(symbols, before, cause, culprit):
    (found,) = evictions_of(symbols, *before, *evicting(9 * MS, 6, "worker_thread", trigger=TTM))
    assert (found.cause, found.culprit.pid) == (cause, culprit)


def test_the_last_invalidation_is_the_memory_and_later_ones_prolong(symbols):
    def changing(time_ns, pid, start, end, *functions):
        fields = hits.NOTIFIER_FIELDS.pack(0x2000, 0x5FFF, start, end, 42)
        return hit(time_ns, Point.INVALIDATION, pid, *functions, fields=fields)

    evictions = Evictions(symbols)
    evictions.add(changing(0, 7, 0, 0x4000, "kcompactd"))
    found = evictions.add(evicting(US, 7, "kcompactd")[0])
    for page in 3, 4:
        where = page << 12, (page + 1) << 12
        evictions.add(changing(page * MS, 8, *where, "do_wp_page", "svm_range_restore_work"))
    assert (found.address, found.size_bytes) == (0x2000, 0x2000)
    (changes,) = evictions.take_changes()
    assert (changes.count, changes.cause, changes.by_restore) == (2, "copy_on_write", True)
    assert (changes.start, changes.end, evictions.take_changes()) == (0x3000, 0x5000, [])


def lines(time_ns, pid):
    return [
        r.QueueEvict(time_ns=time_ns + gpu_id, pid=pid, gpu_id=gpu_id, trigger="userptr")
        for gpu_id in (1, 2)
    ]


def eviction(time_ns, victim, **more):
    return Eviction(
        time_ns=time_ns, victim=victim, trigger="userptr", cause="fork", culprit=None, **more
    )


def test_only_the_traces_own_victims_are_reported():
    victims = Victims(lambda pid: pid == 42)
    for victim in 42, 43, 44:
        victims.add(eviction(S, victim))
    assert victims.take(S) == []
    victims.see(Batch(lines(S, 42) + lines(S, 43)))
    assert [each.victim for each in victims.take(S)] == [42]
    assert victims.is_waiting
    assert (victims.take(9 * S), victims.is_waiting) == ([], False)


@pytest.mark.parametrize("offset_ns", [-50 * US, 50 * US])
def test_a_probe_that_names_no_victim_gets_the_nearest_on_its_side(offset_ns):
    victims = Victims(lambda pid: pid != 43)
    times = {41: S, 42: S + 70 * US, 43: S + 140 * US}
    victims.see(Batch(line for pid, time_ns in times.items() for line in lines(time_ns, pid)))
    for time_ns in times.values():
        victims.add(eviction(time_ns + offset_ns, None, follows_event=offset_ns > 0))
    assert [(e.victim, e.time_ns) for e in victims.take(S)] == [(41, S + 1), (42, times[42] + 1)]


class Driver:
    """A model of one queue of evictions and retries, which holds 5 lines."""

    KINDS = ("queue_evict", "queue_restore")

    def __init__(self):
        self.calls, self.queue, self.dropped = Counter(), [], 0

    def emit(self, retries):
        """A retry is one call that writes that many lines. With none, this is an eviction."""
        name = "restore_rescheduled" if retries else "eviction"
        self.calls[f"kfd_smi_event_queue_{name}"] += 1
        line = r.QueueRestore(time_ns=0, pid=1, gpu_id=1, rescheduled=True)
        for each in [line] * retries or lines(0, 1)[:1]:
            self.calls["kfd_smi_event_add"] += 1
            if len(self.queue) < 5:
                self.queue.append(each)
            else:
                self.dropped += 1

    def read(self):
        found, self.queue = self.queue, []
        mark = r.Lost(time_ns=0, where="driver", gpu_id=1, kinds=self.KINDS)
        return Batch(found + [mark] * (len(found) == 5))


ALL_KINDS = [*Driver.KINDS, "vm_fault", "process_start", "process_end"]
BURSTS = st.lists(st.lists(st.integers(0, 2), max_size=9), max_size=8)


def losses(bursts, kinds, during_reads=()):
    driver, during_reads = Driver(), list(during_reads)
    driver.calls["kfd_smi_event_queue_eviction"] = driver.calls["kfd_smi_event_add"] = 1000
    loss = driver_loss.DriverLoss(
        driver_loss.functions_to_count(kinds), driver.calls.__getitem__, 2
    )

    def read_more():
        batch = driver.read()
        for retries in during_reads.pop() if during_reads else ():
            driver.emit(retries)
        return batch

    found = [loss.account(Batch(), driver.read, 0)]
    for second, burst in enumerate(bursts):
        for retries in burst:
            driver.emit(retries)
        found.append(loss.account(driver.read(), read_more, second * S))
        assert sum(x.count or 0 for b in found for x in b.records(r.Lost)) <= driver.dropped
    found.append(loss.account(driver.read(), driver.read, 99 * S, last=True))
    return [lost.count for batch in found for lost in batch.records(r.Lost)], driver.dropped


@hypothesis.given(BURSTS, BURSTS)
def test_the_drivers_loss_is_exact_even_if_events_come_while_we_count(bursts, during_reads):
    counts, dropped = losses(bursts, ALL_KINDS, during_reads)
    assert None not in counts
    assert sum(counts) == dropped


def test_a_full_queue_that_dropped_nothing_is_no_loss():
    assert losses([[0] * 5, [0] * 4], ALL_KINDS) == ([], 0)


def test_retries_that_cannot_be_counted_leave_the_count_open():
    assert losses([[0] * 7 + [1]], Driver.KINDS) == ([2, None], 3)


def test_a_driver_that_reports_its_drops_is_not_counted_twice():
    driver = Driver()
    loss = driver_loss.DriverLoss(driver_loss.functions_to_count(ALL_KINDS), driver.calls.get, 2)
    batch = Batch([r.Dropped(time_ns=0, pid=1, count=3), r.Lost(time_ns=0, where="driver")])
    assert list(loss.account(batch, driver.read, 0)) == list(batch)


def ring_record(kind, body, time_ns):
    return struct.pack("=IHH", kind, 0, 16 + len(body)) + body + struct.pack("=Q", time_ns)


def test_an_exited_culprit_has_the_name_that_it_took_or_inherited():
    gone = 1 << 23  # above the highest pid

    def named(pid, name, time_ns):
        return ring_record(decoder.COMM, struct.pack("=ii8s", pid, pid, name), time_ns)

    def forked(pid, parent, time_ns):
        return ring_record(decoder.FORK, struct.pack("=4iQ", pid, parent, pid, parent, 0), time_ns)

    one = named(9, b"cut off", 0)[8:] + named(gone, b"sh", 1) + named(gone, b"later", 9)
    other = forked(gone + 1, gone, 2) + forked(gone + 2, gone, 3) + named(gone + 2, b"rsync", 4)
    names = [task_names.last_name([one, other], gone + n) for n in range(4)]
    assert names == ["later", "sh", "rsync", None]


def small_btf():
    names = b"\0mm_struct\0owner\0flags\0"
    number = struct.pack("=4I", 0, 1 << 24, 4, 32)
    inner = struct.pack("=9I", 0, 4 << 24 | 2, 16, 17, 1, 0, 11, 1, 64)
    outer = struct.pack("=6I", 1, 4 << 24 | 1, 80, 0, 2, 512)
    types = number + inner + outer
    return (
        struct.pack("=HH5I", 0xEB9F, 1, 24, 0, len(types), len(types), len(names)) + types + names
    )


def test_btf_gives_a_member_of_a_nameless_inner_structure():
    assert Btf(small_btf()).offset("mm_struct", "owner") == 72
    with pytest.raises(ValueError, match="has no mm_struct"):
        Btf(small_btf()).offset("mm_struct", "own")


def test_damage_is_a_value_error_or_a_gap():
    chance, mode = random.Random(2), hits.mode(arguments=True, fields=True, user=True)
    body = struct.pack("=iiQQQ", 7, 8, 9, 1, KERNEL) + struct.pack("=I4s", 4, b"abcd")
    body += struct.pack("=9Q", 2, *range(8)) + struct.pack("=Q16sQ", 16, b"stack", 8)
    body += struct.pack("=4Q", 2, 30, 20, 10)
    whole = struct.pack("=IHH", decoder.SAMPLE, 0, 8 + len(body)) + body
    (found,), has_gap = hits.decode(whole, Point.EVICTION, mode.sample_type, 100)
    assert (found.time_ns, found.arguments, found.fields) == (109, (10, 20, 30), b"abcd")
    assert (found.user.stack, found.user.registers[16], has_gap) == (b"stack\0\0\0", 3, False)

    def damaged(data):
        data = bytearray(data)
        data[chance.randrange(len(data))] = chance.choice([0, 1, 0x7F, 0xFF])
        return bytes(data[: chance.choice([len(data), chance.randrange(len(data))])])

    outcomes = set()
    for _ in range(2000):
        outcomes.add(hits.decode(damaged(whole), Point.EVICTION, mode.sample_type, 0).has_gap)
        try:
            Btf(damaged(small_btf())).offset("mm_struct", "owner")
        except ValueError:
            outcomes.add(ValueError)
    assert outcomes == {True, False, ValueError}
