"""The interpreter that every view shares: what is one incident, and what is none."""

import random

import attrs
import pytest

from support import kernel_logs as k
from support.kernel_logs import GPU_ID, OTHER_PCI, PCI, S, driver, recorded
from tracer import Batch, Gpu
from tracer import records as r
from tracer.logs import incident_list, patterns
from tracer.logs.incidents import IDS, Incidents

HOUR = 3600 * S


def read(*traces, piece=1000, gpus=k.GPUS):
    """Each trace is a list of records. They are read one after another."""
    incidents = Incidents()
    for records in traces:
        header = k.live_header(gpus=gpus)
        for start in range(0, len(records), piece):
            incidents.add(Batch(records[start : start + piece], header=header))
    return incidents


def of_story(story, **options):
    return read(recorded(story), **options).all()


def ids(story):
    return [incident.id for incident in of_story(story)]


# One line for each wording in Linux 6.1, 6.12 and 7.3, with its incident and cause.
MESSAGES = [
    ("[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:3 pasid:32769)", "vm-fault", None),
    ("[mmhub0] retry page fault (src_id:0 ring:0 vmid:3 pasid:32769)", "vm-fault", None),
    ("GPU fault detected: 146 0x0000480c", "vm-fault", None),
    ("GPU reset begin!", "gpu-reset", None),
    ("GPU reset begin!. Source:  2", "gpu-reset", "RAS error"),
    ("GPU reset(3) failed with error -62", "gpu-reset", None),
    ("VRAM is lost due to GPU reset!", "gpu-reset", None),
    ("[drm:mes_v11_0_x [amdgpu]] *ERROR* MES failed to response msg=3", "scheduler-hang", "MES"),
    ("MES(1) failed to respond to msg=MISC (WAIT_REG_MEM)", "scheduler-hang", "MES"),
    ("MES(0, 1) failed to respond to msg=2", "scheduler-hang", "MES"),
    ("HIQ MQD's queue_doorbell_id0 is not 0, Queue preemption time out", "scheduler-hang", "HWS"),
    ("XCC 3: Queue preemption failed for queue with doorbell_id: 8000", "scheduler-hang", "HWS"),
    ("Failed to quiesce KFD", "scheduler-hang", None),
    ("ring gfx_0.0.0 timeout, but soft recovered", "ring-timeout", "gfx_0.0.0"),
    ("SMU: I'm not done with your previous command: SMN_C2PMSG_66:0x12", "smu-hang", None),
    ("SMU: No response msg_reg: 12 resp_reg: 0", "smu-hang", None),
    ("Failed to export SMU metrics table!", "smu-hang", None),
    ("SVM mapping failed, exceeds resident system memory limit", "svm-limit", None),
    (
        "Runlist is getting oversubscribed due to too many queues. Expect reduced ROCm perf",
        "runlist-oversubscribed",
        "too many queues",
    ),
    (
        "workqueue: amdgpu_amdkfd_restore_userptr_worker [amdgpu] hogged CPU for >13333us 4 times",
        "slow-restore",
        "amdgpu_amdkfd_restore_userptr_worker",
    ),
    ("Freeing queue vital buffer 0x7f3a10000000, queue evicted", "queue-buffer-freed", None),
    ("2 correctable hardware errors detected in umc block", "hardware-error", "correctable"),
    (
        "{7} socket: 1, die: 0, 1 new uncorrectable hardware errors detected in gfx block",
        "hardware-error",
        "uncorrectable",
    ),
    ("poison is consumed by client 10, kick off gpu reset flow", "hardware-error", "uncorrectable"),
    ("Poison is created, no user action is needed.", "hardware-error", "deferred"),
    ("Saved bad pages 12 reaches threshold value 10", "hardware-error", "bad pages"),
    ("ERROR: GPU over temperature range(SW CTF) detected!", "hardware-error", "overheated"),
    ("device lost from bus!", "hardware-error", "lost"),
    ("PCIe Bus Error: severity=Uncorrectable (Fatal), type=X", "hardware-error", "link"),
    ("PCIe Bus Error: severity=Corrected, type=X", "hardware-error", "link correctable"),
    ("WARN: GPU is throttled, expect performance decrease. PPT.", "throttled", None),
    ("Out of memory: Killed process 7 (a (b)) total-vm:1kB", "oom-kill", None),
    ("Memory cgroup out of memory: Killed process 7 (python) total-vm:1kB", "oom-kill", "cgroup"),
]


@pytest.mark.parametrize(("text", "id_", "cause"), MESSAGES, ids=[row[0] for row in MESSAGES])
def test_each_wording_is_known(text, id_, cause):
    (incident,) = of_story(driver(1, text))
    assert (incident.id, incident.cause, incident.pci_address) == (id_, cause, PCI)
    assert incident.gpu_ids == (GPU_ID,)
    assert "None" not in incident.description


def test_every_kind_of_incident_has_a_pattern():
    assert {pattern.id for pattern in patterns.KERNEL + patterns.RUNTIME} == {*IDS, None}


@pytest.mark.parametrize(
    "text",
    [
        "workqueue: dm_irq_work_func [amdgpu] hogged CPU for >10000us 4 times",
        f"amdgpu {PCI}: amdgpu: MODE2 reset",  # at a suspend
        f"amdgpu {PCI}: [drm] *ERROR* [CRTC:72:crtc-0] flip_done timed out",
        f"amdgpu {PCI}: amdgpu: 0 correctable hardware errors detected in umc block",
        f"amdgpu {PCI}: socket: 0, die: 0, 5 correctable hardware errors detected in total in umc",
        f"amdgpu {PCI}: amdgpu:  Process GPU reset begin! pid 7 thread x pid 7",
        "pcieport 0000:00:01.1: AER: Uncorrected (Fatal) error received: 0000:01:00.0",
        "INFO: task rsync:7 blocked for more than 120 seconds.",
    ],
)
def test_noise_is_no_incident(text):
    assert ids([(1, text)]) == []


def test_a_link_error_counts_if_it_is_from_a_gpu():
    line = f"pcieport 0000:00:01.1: AER: Uncorrected (Fatal) error received: {PCI}"
    (incident,) = of_story([(1, line)])
    assert (incident.id, incident.pci_address, incident.suspect) == (
        "hardware-error",
        PCI,
        "hardware",
    )


def test_a_hung_task_needs_a_frame_of_the_drivers():
    def hung(seconds, pid, *frames):
        first = f"INFO: task python:{pid} blocked for more than {seconds} seconds."
        return [(seconds, line) for line in (first, *frames)]

    frame = " amdgpu_bo_create+0x42/0x210 [amdgpu]"
    story = hung(120, 7, frame, frame) + hung(121, 8, f" ?{frame}") + hung(240, 7, frame)
    (incident,) = of_story(story)
    assert (incident.id, incident.pid, incident.count) == ("hung-task", 7, 2)


@pytest.mark.parametrize(
    "lines",
    [
        [
            "[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:1, "
            "for process a b pid 7 thread c pid 8)"
        ],
        [
            "[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:1)",
            " for process a b pid 7 thread c pid 8)",
        ],
        [
            "[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:1)",
            " in process a b pid 7 thread c pid 8)",
        ],
        ["GPU fault detected: 146 0x0000480c for process a b pid 7 thread c pid 8"],
    ],
)
def test_the_process_is_named_in_any_of_the_drivers_ways(lines):
    (fault,) = of_story(driver(1, *lines))
    assert (fault.name, fault.pid, fault.tid) == ("a b", 7, 8)


@pytest.mark.parametrize(
    ("options", "suspect", "words"),
    [
        ({}, "job", "a shader of python (4242) wrote to 0x7f3a00100000, which is not writable"),
        ({"write": False}, "job", "read from 0x7f3a00100000, which is not mapped"),
        ({"walker_error": 1}, None, "a shader"),
        ({"client": "CPF", "walker_error": 1}, "driver", "the command processor"),
        ({"client": "CPC"}, None, "the command processor"),
        ({"client": "SDMA0", "walker_error": 1}, "driver", "the copy engine"),
        ({"client": "SDMA0"}, None, "the copy engine"),
        ({"vmid": 0}, "driver", "a shader"),
    ],
)
def test_the_suspect_follows_from_the_client(options, suspect, words):
    (fault,) = of_story(k.fault(1, **options))
    assert fault.suspect == suspect
    assert words in fault.description


def test_the_status_word_alone_says_what_its_lines_would():
    whole, cut = of_story(k.fault(1)), of_story(k.fault(1)[:4])
    assert cut[0].description == whole[0].description
    assert (cut[0].client, cut[0].access, cut[0].suspect) == ("TCP", "write", "job")


@pytest.mark.parametrize(("status", "suspect"), [("00000000", None), ("FFFFFFFF", "hardware")])
def test_a_status_that_says_nothing_is_not_decoded(status, suspect):
    lines = [(s, text.replace("00841051", status)) for s, text in k.fault(1)]
    (fault,) = of_story(lines)
    assert (fault.client, fault.access, fault.suspect) == (None, None, suspect)


def test_a_status_word_in_another_layout_is_left_to_its_lines():
    word = f"_LO32:0x{8 << 22 | 8 << 11 | 3 << 5:08X}"
    (fault,) = of_story([(s, t.replace(":0x00841051", word)) for s, t in k.fault(1)[:4]])
    assert (fault.client, fault.access) == (None, None)


@pytest.mark.parametrize("start", range(8))
@pytest.mark.parametrize("piece", [1, 1000])
def test_a_paste_may_begin_or_end_inside_a_fault(start, piece):
    for lines in k.fault(1)[start:], k.fault(1)[: start + 1]:
        (fault,) = of_story(lines, piece=piece)
        assert fault.count == 1
        assert fault.address in (None, k.ADDRESS)
        assert fault.access in (None, "write")


def test_the_details_of_two_faults_are_not_mixed():
    (burst,) = of_story(k.fault(1)[3:] + k.fault(1.1, address=0x5000)[:3])
    assert (burst.count, burst.client, burst.address) == (2, "TCP", None)


def test_the_lines_of_gpus_may_interleave():
    one = k.fault(1)
    other = k.fault(1, pci=OTHER_PCI, pid=77, client="CPF", write=False, address=0x5000)
    faults = of_story([line for pair in zip(one, other, strict=True) for line in pair])
    assert [(f.pci_address, f.pid, f.address, f.client, f.access) for f in faults] == [
        (PCI, 4242, k.ADDRESS, "TCP", "write"),
        (OTHER_PCI, 77, 0x5000, "CPF", "read"),
    ]


def test_another_message_that_begins_with_process_names_no_fault():
    first, _, *rest = k.fault(1)
    (fault,) = of_story([first, *driver(1, "Process pid 77 got unhandled exception"), *rest])
    assert fault.pid is None


def test_a_burst_is_one_incident_for_each_process_with_the_first_details():
    story = k.fault(1) + [line for n in range(9) for line in k.fault(2 + n, address=n << 12)[:3]]
    story += k.fault(11, pid=1242) + k.fault(100)  # which is given the same pasid
    found = [(fault.pid, fault.count, fault.address) for fault in of_story(story)]
    assert found == [(4242, 10, k.ADDRESS), (1242, 1, k.ADDRESS), (4242, 1, k.ADDRESS)]


def test_what_a_gpu_says_while_it_is_reset_is_an_after_effect():
    begin, *rest = k.reset(2, source=1)
    during = k.mes_hang(3) + k.fault(3.5) + driver(4, "Failed to export SMU metrics table!")
    story = k.ring_timeout(1)[:4] + [begin] + during + [(5, text) for _, text in rest]
    timeout, reset = of_story(story + k.freed_buffer(6))
    assert (timeout.id, timeout.recovered, reset.id) == ("ring-timeout", True, "gpu-reset")


def test_a_hang_after_the_recovery_is_a_new_one():
    story = k.mes_hang(1) + k.reset(1.1) + k.mes_hang(3) + k.reset(3.1, ends="failed")
    found = [(incident.id, incident.recovered) for incident in of_story(story)]
    assert found == [
        ("scheduler-hang", True),
        ("gpu-reset", True),
        ("scheduler-hang", None),
        ("gpu-reset", False),
    ]


def test_a_hang_that_names_no_gpu_gets_that_of_its_reset():
    hang, _ = of_story(k.hws_hang(1, pci=None) + k.reset(1.1))
    assert hang.pci_address == PCI


@pytest.mark.parametrize("piece", [1, 1000])
@pytest.mark.parametrize(("exits", "count"), [(4242, 0), (77, 1), (None, 1)])
def test_a_freed_queue_buffer_is_the_hang_only_if_its_process_lives_on(exits, count, piece):
    records = [r.QueueEvict(time_ns=S, pid=4242, gpu_id=GPU_ID, trigger="svm")]
    records += recorded(k.freed_buffer(1))
    records += [r.ProcessExit(time_ns=2 * S, pid=exits)] if exits else []
    records += [r.HostActivity(time_ns=9 * S, interval_ns=S, vmstat={})]
    incidents = read(records, piece=piece)
    assert [incident.pid for incident in incidents.all()] == [4242] * count
    assert incidents.count("queue-buffer-freed") == count


def reset_events(time_ns, *gpu_ids, sequence=1, lasts=S, cause="MES hang"):
    starts = [
        r.ResetStart(time_ns=time_ns + n, gpu_id=gpu_id, sequence=sequence, cause=cause)
        for n, gpu_id in enumerate(gpu_ids)
    ]
    if lasts is None:
        return starts
    ends = [r.ResetEnd(time_ns=time_ns + lasts, gpu_id=g, sequence=sequence) for g in gpu_ids]
    return starts + ends


def crash_events(seconds=5):
    fault = r.VmFault(time_ns=seconds * S, gpu_id=GPU_ID, tid=4242, name="python")
    return [fault, *reset_events((seconds + 2) * S + S // 100, GPU_ID)]


@pytest.mark.parametrize("piece", [1, 3, 1000])
@pytest.mark.parametrize("order", ["events first", "log first", "by time"])
def test_what_an_event_and_the_log_both_report_is_one_incident(order, piece):
    events, lines = crash_events(), recorded(k.crash(5))
    records = lines + events if order == "log first" else events + lines
    if order == "by time":
        records.sort(key=lambda record: record.time_ns)
    incidents = read(records, piece=piece)
    found = [(each.id, each.count, each.recovered) for each in incidents.all()]
    assert found == [("vm-fault", 1, None), ("scheduler-hang", 1, True), ("gpu-reset", 1, True)]
    assert incidents.all()[0].address == k.ADDRESS
    assert incidents.count("gpu-reset") == incidents.count("vm-fault", GPU_ID) == 1


def test_a_faults_thread_finds_its_process():
    named = r.TaskName(time_ns=0, pid=4242, tid=4250, name="worker")
    fault = r.VmFault(time_ns=S, gpu_id=GPU_ID, tid=4250, name="worker")
    for records in [named, fault], [fault, named]:
        assert [each.pid for each in read(records, piece=1).all()] == [4242]


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_traces_see_everything_once(seed):
    rng = random.Random(seed)
    records = [
        record
        for seconds in (5, 30, 3600)
        for record in crash_events(seconds) + recorded(k.crash(seconds))
    ]

    def as_another_tracer_reads_them():
        late_ns = rng.randrange(S // 10)
        return [attrs.evolve(record, time_ns=record.time_ns + late_ns) for record in records]

    # Each reset has the next number.
    records = [
        attrs.evolve(each, sequence=each.time_ns // (20 * S)) if hasattr(each, "sequence") else each
        for each in records
    ]
    incidents = read(*(as_another_tracer_reads_them() for _ in range(8)), piece=rng.choice([1, 50]))
    assert incidents.counts() == {
        (id_, PCI): 3 for id_ in ("vm-fault", "scheduler-hang", "gpu-reset")
    }
    assert len(incidents.all()) == 9


def test_traces_that_follow_each_other_add_up():
    def limits(*times):
        text = "SVM mapping failed, exceeds resident system memory limit"
        return recorded([line for seconds in times for line in driver(seconds, text, pci=None)])

    (burst,) = read(limits(1, 2, 3), limits(5, 6), limits(1, 2)).all()
    assert burst.count == 5


THREE_GPUS = tuple(Gpu(gpu_id=n, pci_address=f"0000:0{n}:00.0") for n in (1, 2, 3))
PARTITIONS = tuple(Gpu(gpu_id=n, pci_address=PCI, partition=n) for n in (1, 2, 3))
UNPLACED = tuple(Gpu(gpu_id=n) for n in (1, 2, 3))


@pytest.mark.parametrize("gpus", [THREE_GPUS, UNPLACED], ids=["addresses", "none"])
def test_three_gpus_reset_an_hour_apart_are_three(gpus):
    records = reset_events(S, 1, lasts=None) + reset_events(HOUR, 2) + reset_events(2 * HOUR, 3)
    incidents = read(records, gpus=gpus)
    assert [(each.gpu_ids, each.recovered) for each in incidents.all()] == [
        ((1,), False),
        ((2,), True),
        ((3,), True),
    ]
    assert incidents.count("gpu-reset") == 3


@pytest.mark.parametrize(("gpus", "count"), [(PARTITIONS, 1), (UNPLACED, 1), (THREE_GPUS, 3)])
def test_the_partitions_of_one_gpu_are_reset_once(gpus, count):
    incidents = read(reset_events(S, 1, 2, 3, lasts=25 * S), gpus=gpus)
    assert incidents.count("gpu-reset") == len(incidents.all()) == count
    assert [incidents.count("gpu-reset", gpu_id) for gpu_id in (1, 2, 3)] == [1, 1, 1]
    assert {(each.recovered, each.end_ns) for each in incidents.all()} == {(True, 26 * S)}


def test_resets_in_quick_succession_are_each_counted():
    events = reset_events(S, GPU_ID, lasts=S // 4) + reset_events(2 * S, GPU_ID, sequence=2)
    lines = recorded(k.reset(1) + k.reset(2))
    for records in events, lines, events + lines, lines + events:
        assert read(records).count("gpu-reset") == 2


def test_a_lone_end_is_a_reset_and_its_start_may_come_later():
    start, end = reset_events(S, GPU_ID, lasts=25 * S)
    assert [each.recovered for each in read([end]).all()] == [True]
    (reset,) = read([end], [start]).all()
    assert (reset.time_ns, reset.end_ns, reset.recovered) == (S, 26 * S, True)


def test_each_incident_settles_once_when_its_lines_have_come():
    incidents, header = Incidents(), k.live_header()
    (changed,) = incidents.add(Batch(crash_events()[:1], header=header))
    assert incidents.take_settled(6 * S) == []
    assert incidents.add(Batch(recorded(k.fault(5)), header=header)) == [changed]
    assert [fault.address for fault in incidents.take_settled(7 * S)] == [k.ADDRESS]
    assert incidents.take_settled() == []


def test_the_oldest_are_forgotten_but_still_counted(monkeypatch):
    monkeypatch.setattr(incident_list, "MAX_INCIDENTS", 5)
    incidents = read(recorded([line for n in range(12) for line in k.reset(100 * n)]))
    assert (len(incidents.all()), incidents.forgotten, incidents.count("gpu-reset")) == (5, 7, 12)
    assert incidents.all()[0].time_ns == 700 * S
