"""Names, on constructed sysfs trees, and beside what perf makes of the same ones."""

import itertools
import os
import re
import subprocess

import pytest

from support import need_program, perf
from tracer import UnavailableError
from tracer.perf import events, list_blocks, names, pmus, syscall, tracepoints


def flat(text, **options):
    return [event for group in names.parse(text, **options) for event in group]


def spelled(text, **options):
    return [[event.name for event in group] for group in names.parse(text, **options)]


FLAGS = {
    "pinned": syscall.PINNED,
    "exclusive": syscall.EXCLUSIVE,
    "exclude_user": syscall.EXCLUDE_USER,
    "exclude_kernel": syscall.EXCLUDE_KERNEL,
    "exclude_hv": syscall.EXCLUDE_HV,
    "exclude_idle": syscall.EXCLUDE_IDLE,
    "exclude_host": syscall.EXCLUDE_HOST,
    "precise_ip": syscall.PRECISE,
}


def as_perf_builds(name, environment=None):
    """The first event's type, configs and flags, or None if perf does not take the name."""
    command = [need_program("perf"), "stat", "-vv", "-e", name, "true"]
    said = subprocess.run(command, capture_output=True, text=True, env=environment).stderr
    if not (block := re.search(r"perf_event_attr:\n(.*?)\n-----", said, re.DOTALL)):
        return None
    found = re.findall(r"(\w+)(?: \})? +(0x[0-9a-f]+|\d+)", block[1])
    attr = {key: int(number, 0) for key, number in found}
    flags = sum(bit * attr.get(key, 0) for key, bit in FLAGS.items())
    return *(attr.get(key, 0) for key in ("type", "config", "config1", "config2")), flags


def as_we_build(name):
    try:
        event = flat(name)[0]
    except (UnavailableError, ValueError):
        return None
    flags = event.flags & ~syscall.EXCLUDE_GUEST  # which perf sets by itself
    return event.type, event.config, event.config1, event.config2, flags


def test_built_in_names_are_built_as_perf_builds_them():
    perf.need_perf_events()
    words = [*events._SOFTWARE, *events._HARDWARE, *events.hardware_names()]
    words += [f"{cache}-misses" for cache in events._numbered(events._CACHE_ROWS)]
    words += [f"LLC-{word}" for word in events._numbered(events._OPERATION_ROWS)]
    words += [f"node-store-{word}" for word in events._numbered(events._RESULT_ROWS)]
    words += ["L1-dcache", "dTLB-miss-write", "r1a8", "rFFFF00c0:u", "software/config=2/"]
    words += [f"cs:{letters}" for letters in ("u", "k", "h", "uk", "D", "e", "I", "G", "H", "ppu")]
    words += ["{cs,faults}:u", "{cs:k,faults}:u", "{cs,faults}:D", "cs/name=x/k", "faults,cs"]
    theirs = {word: as_perf_builds(word) for word in words}
    both = {word: built for word, built in theirs.items() if built}
    assert len(both) > 0.9 * len(theirs)
    assert {word: as_we_build(word) for word in both} == both


def test_this_machines_pmus_and_tracepoints_are_built_as_perf_builds_them():
    perf.need_tracefs()
    words = [name for block in list_blocks() if block.terms for name in block.counters[:10]]
    words += [*tracepoints.names()[::150], "sched:sched_switch:k"]
    assert {w: as_we_build(w) for w in words} == {w: as_perf_builds(w) for w in words}


def test_amd_pmus_are_built_as_perf_builds_them_from_the_same_tree(sysfs):
    perf.need_privilege()
    words = [
        f"{pmu}/{file.removeprefix('events/')}/"
        for pmu, files in perf.PMUS.items()
        for file in files
        if re.fullmatch(r"events/(?!choose)[^.]*", file)
    ]
    words += [
        "amd_iommu_1/csource=5,devid=0xc300,devid_mask=0xffff,pasid=0xfffff,pasid_mask=7/",
        "amd_iommu_0/mem_trans_total,domid=12,domid_mask=0xffff/",
        "amdgpu_1/event=0x7,instance=0x4b,umask=0x2,type=0x2/",
        "cpu/event=0xfff,umask=010,edge/u",
        "cpu/odd=0x55,far=0xffffffffffffffff/",
        "cpu/choose,umask=0x41/",
        "cpu/retired,event=0x2/",
        "cpu/config=0x100,config=0x200,config1=3,event=1/",
        "cpu/event=retired/",
        "cpu/RETIRED/k",
        "cpu/r1a8/",
        "cpu//",
        "retired",
        "energy-pkg",
    ]
    environment = os.environ | {"SYSFS_PATH": str(sysfs)}
    theirs = {word: as_perf_builds(word, environment) for word in words}
    assert None not in theirs.values(), theirs
    assert {word: as_we_build(word) for word in words} == theirs


def test_split_fields_fill_from_their_lowest_bit(sysfs):
    (event,) = flat("cpu/event=0x1c0,odd=0x43/")
    assert (event.config, event.config1) == (0x1_0000_00C0, 1 << 1 | 1 << 6 | 1 << 44)


def test_scale_unit_and_cpumask(sysfs):
    (event,) = flat("power/energy-pkg/")
    assert (event.scale, event.unit, event.cpus) == (2**-32, "Joules", (0, 1))


def test_amdgpu_has_no_cpumask_but_counts_on_one_cpu(sysfs):
    (event,) = flat("amdgpu_0/xgmi_link1_data_outbound/")
    assert (event.type, event.config) == (30, 0x0200_0000_0002_4707)
    assert (event.machine_wide, event.cpus) == (True, (0,))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cs,\r\n faults:u\t,task-clock\n", [["cs"], ["faults:u"], ["task-clock"]]),
        (["cs", "cs,faults"], [["cs"], ["faults"]]),
        ("{cycles,cs}:u,{cycles:u,faults}", [["cycles:u", "cs:u"], ["cycles:u#2", "faults"]]),
        ("cpu/event=1,umask=2/,cs", [["cpu/event=1,umask=2/"], ["cs"]]),
        ("cpu/event=1,name='a,b/c'/", [["a,b/c"]]),
        ("mem_trans_total", [["amd_iommu_0/mem_trans_total/"], ["amd_iommu_1/mem_trans_total/"]]),
        ("amd_iommu/csource=5/", [["amd_iommu_0/csource=5/"], ["amd_iommu_1/csource=5/"]]),
        ("amdgpu/xgmi_link5_data_outbound/", [["amdgpu_1/xgmi_link5_data_outbound/"]]),
        ("amdgpu*/cake0_pcsout_txdata/", [["amdgpu_df_0/cake0_pcsout_txdata/"]]),
        (
            "{amd_iommu/csource=1/,amd_iommu/csource=2/}",
            [[f"amd_iommu_{n}/csource=1/", f"amd_iommu_{n}/csource=2/"] for n in (0, 1)],
        ),
    ],
)
def test_lists_groups_and_families(sysfs, text, expected):
    assert spelled(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("page-faults/1", [("page-faults", 1, None)]),
        ("page-faults:u/10,cpu-clock/99Hz", [("page-faults:u", 10, None), ("cpu-clock", None, 99)]),
        ("faults/1,cpu/retired/", [("faults", 1, None), ("cpu/retired/", None, None)]),
        ("faults/period=3/,cs/freq=4/", [("faults", 3, None), ("cs", None, 4)]),
        ("cpu/retired/1000", [("cpu/retired/", 1000, None)]),
        ("cpu/retired/99Hz", [("cpu/retired/", None, 99)]),
        ("cpu/retired//1000", [("cpu/retired/", 1000, None)]),
        ("cpu/retired/u/5", [("cpu/retired/u", 5, None)]),
        ("{cs,faults}/2", [("cs", 2, None), ("faults", 2, None)]),
    ],
)
def test_periods(sysfs, text, expected):
    assert [(e.name, e.period, e.frequency_hz) for e in flat(text, sampling=True)] == expected


@pytest.mark.parametrize("gpu", [perf.GPU_ID, perf.GPU_ADDRESS, "C3:00.0"])
def test_one_gpus_traffic_is_counted_on_its_own_iommu(sysfs, gpu):
    (event,) = flat(f"amd_iommu/mem_trans_total,gpu={gpu}/")
    assert event.name == f"amd_iommu_1/mem_trans_total,gpu={gpu}/"
    assert (event.type, event.config, event.config1) == (21, 0xC300 << 8 | 5, 0xFFFF)


def test_the_older_unnumbered_iommu(monkeypatch, tmp_path):
    perf.use_sysfs(monkeypatch, tmp_path, perf.OLD_IOMMU, iommu="ivhd0")
    whole, one = flat(f"amd_iommu/mem_trans_total/,amd_iommu/mem_trans_total,gpu={perf.GPU_ID}/")
    assert (whole.name, whole.config, one.config) == ("amd_iommu/mem_trans_total/", 5, 0xC30005)
    with pytest.raises(UnavailableError, match=r"did you mean amd_iommu\?"):
        flat("amd_iommu_0/mem_trans_total/")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("page-fault", "did you mean page-faults"),
        ("PAGE_FAULTS", "did you mean page-faults"),
        ("page-fault:u", "did you mean page-faults"),
        ("page-fault/1", "did you mean page-faults"),
        ("L1-icache-stores", "did you mean L1-dcache-stores"),
        ("mem_trans_totl", "did you mean amd_iommu_0/mem_trans_total/ or amd_iommu_1/"),
        ("amd_iommu/mem_trans_totl/", "did you mean mem_trans_total"),
        ("amd_iommu_0/dev_id=1/", "did you mean devid"),
        ("amd_iomu_0/csource=1/", "did you mean amd_iommu_0"),
        ("zzzz", "see kfd-tracer list"),
        ("..//", "no PMU"),
        ("sched:sched_switch", "tracefs is not mounted"),
        ("amd_iommu/csource=1,gpu=5/", "ids here: 53912"),
        ("amd_iommu/csource=1,gpu=01:00.0/", "no device 0000:01:00.0 behind an AMD IOMMU"),
        ("amd_iommu_0/csource=1,gpu=53912/", "is behind amd_iommu_1"),
    ],
)
def test_a_name_that_is_not_here(sysfs, text, message):
    with pytest.raises(UnavailableError, match=message):
        flat(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [("amdgpu_0/event=1/", "Vega20 and Arcturus"), ("amd_iommu/csource=1/", "needs an AMD IOMMU")],
)
def test_a_missing_amd_pmu_says_which_machines_have_one(monkeypatch, tmp_path, text, message):
    perf.use_sysfs(monkeypatch, tmp_path, {})
    with pytest.raises(UnavailableError, match=message):
        flat(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *itertools.product(
            ["", "cs,", ",cs", "{cs", "cs}", "{}", "{{cs}}", "cpu/event=1", "cs faults", "c\x1bs"],
            ["cannot read the event name"],
        ),
        ("cpu/n\0=x/", "cannot read the event name"),
        ("cs/name=\udcff/", "cannot read the event name"),
        ([], "at least one"),
        ("cs:z", "modifiers"),
        ("cs:pppp", "modifiers"),
        ("cs/umask=1/", "takes the terms"),
        ("cs/0", "period or frequency"),
        ("cs/1", "a counter has no period"),
        ("cpu/umask=256/", "the most is 0xff"),
        ("cpu/umask=-1/", "needs a 64-bit number"),
        ("cpu/config=0x10000000000000000/", "needs a 64-bit number"),
        ("cpu/choose/", "cpu/choose,umask=N/"),
        ("cpu/retired,choose/", "two events"),
        ("cpu/gpu=1/", "amd_iommu only"),
        ("amd_iommu/gpu=left/", "id or PCI address"),
        ("amd_iommu/csource=1/u", "only the modifiers D and e"),
        ("{cs,amd_iommu_0/csource=1/}", "cannot mix"),
        ([f"r{n:x}" for n in range(513)], "more than 512 events"),
        ("x" * 40_000, "at most 32,768 characters"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_malformed_name(sysfs, text, message):
    with pytest.raises(ValueError, match=message) as caught:
        flat(text)
    assert str(caught.value).isprintable()


def test_amd_pmus_cannot_be_sampled(sysfs):
    with pytest.raises(ValueError, match="counted but not sampled"):
        flat("amd_iommu/mem_trans_total/1", sampling=True)


@pytest.mark.parametrize(
    "damage",
    [
        {"format/event": "config:9-3"},
        {"format/event": "config:0-64"},
        {"format/event": "config9:0"},
        {"events/energy-pkg.scale": "nan"},
        {"type": ""},
    ],
)
def test_a_sysfs_file_that_makes_no_sense_is_named(monkeypatch, tmp_path, damage):
    perf.use_sysfs(monkeypatch, tmp_path, {"power": perf.PMUS["power"] | damage})
    with pytest.raises(UnavailableError, match=f"power/{next(iter(damage))}"):
        flat("power/energy-pkg/")


def test_tracepoints_by_name_and_wildcard(sysfs):
    folder = sysfs / "kernel/debug/tracing/events"
    for number, name in enumerate(["amdgpu_bo_create", "amdgpu_bo_move", "amdgpu_iv"], 70):
        (folder / "amdgpu" / name).mkdir(parents=True)
        (folder / "amdgpu" / name / "id").write_text(f"{number}\n")
    (folder / "amdgpu" / "enable").touch()
    assert [(e.type, e.config) for e in flat("amdgpu:amdgpu_bo_move")] == [(2, 71)]
    assert [event.config for event in flat("amd*:*_bo_*")] == [70, 71]
    for wrong in "amdgpu:amdgpu_bo_mve", "amdgpu_bo_move", "amdgp:amdgpu_bo_move":
        with pytest.raises(UnavailableError, match="did you mean amdgpu:amdgpu_bo_move"):
            flat(wrong)


def test_blocks_have_their_counters_and_limits(sysfs):
    blocks = {block.name: block for block in list_blocks()}
    assert blocks.keys() - {"hardware"} == perf.PMUS.keys()
    assert (len(blocks["amdgpu_1"].counters), blocks["amdgpu_1"].limit) == (6, 4)
    assert (blocks["amd_iommu_1"].limit, blocks["amd_iommu_1"].machine_wide) == (None, True)
    assert blocks["power"].counters == ("power/energy-pkg/",)
    assert "devid_mask" in blocks["amd_iommu_0"].terms
    listed = [name for block in blocks.values() for name in block.counters if "choose" not in name]
    assert [event.name for event in flat(listed)] == listed


def test_cpu_lists():
    assert pmus.parse_ranges("0-2,64", 65) == (0, 1, 2, 64)
    assert [pmus.parse_ranges(text, 64) for text in ("", "64", "1-", "a")] == [None] * 4
