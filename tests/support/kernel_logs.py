"""Constructed kernel logs: stories in the driver's own words, and every way of saving one.

A story is a list of (seconds, text). The wording follows the driver's format strings; the names,
pids and addresses are made up.
"""

import datetime
import json
import re

import attrs

import tracer
from support.recordings import header
from tracer import Gpu
from tracer import records as r
from tracer.analysis import analyse

S = 10**9
PCI, OTHER_PCI = "0000:0a:00.0", "0000:0b:00.0"
GPU_ID = 1001
GPUS = (Gpu(gpu_id=GPU_ID, node=2, architecture="gfx1151", pci_address=PCI),)
ADDRESS = 0x7F3A00100000
BOOTED_AT = 1000  # the stories' second 0 is this long after boot
STARTED = datetime.datetime(2027, 1, 15, 8, tzinfo=datetime.UTC)  # and at this time
STARTED_NS = int(STARTED.timestamp()) * S
BOOT_ID = "0123456789abcdef" * 2

CLIENT_IDS = {"CPF": 4, "CPC": 5, "TCP": 8, "SDMA0": 13}


def driver(seconds, *texts, pci=PCI):
    """Lines of one GPU, ten microseconds apart."""
    prefix = f"amdgpu {pci}: amdgpu: " if pci else "amdgpu: "
    return [(seconds + n / 100_000, prefix + text) for n, text in enumerate(texts)]


def fault(
    seconds,
    *,
    client="TCP",
    write=True,
    walker_error=0,
    pid=4242,
    name="python",
    address=ADDRESS,
    vmid=8,
    pci=PCI,
):
    permissions = 5 if write else 3
    status = 1 | walker_error << 1 | permissions << 4 | CLIENT_IDS[client] << 9
    status |= write << 18 | vmid << 20
    return driver(
        seconds,
        f"[gfxhub] page fault (src_id:0 ring:24 vmid:{vmid} pasid:{32768 + pid % 1000})",
        f" Process {name} pid {pid} thread {name} pid {pid}",
        f"  in page starting at address {address:#018x} from client 10",
        f"GCVM_L2_PROTECTION_FAULT_STATUS:0x{status:08X}",
        f"\t Faulty UTCL2 client ID: {client} ({CLIENT_IDS[client]:#x})",
        "\t MORE_FAULTS: 0x1",
        f"\t WALKER_ERROR: {walker_error:#x}",
        f"\t PERMISSION_FAULTS: {permissions:#x}",
        "\t MAPPING_ERROR: 0x0",
        f"\t RW: {int(write):#x}",
        pci=pci,
    )


def mes_hang(seconds, pci=PCI):
    return driver(
        seconds,
        "MES failed to respond to msg=REMOVE_QUEUE",
        "failed to remove hardware queue from MES, doorbell=0x1002",
        "MES might be in unrecoverable state, issue a GPU reset",
        "Failed to evict queue 1",
        "Failed to evict process queues",
        pci=pci,
    )


def hws_hang(seconds, pci=PCI):
    return driver(
        seconds,
        "qcm fence wait loop timeout expired",
        "The cp might be in an unrecoverable state due to an unsuccessful queues preemption",
        "Failed to evict process queues",
        pci=pci,
    )


def reset(seconds, *, source=3, ends="succeeded!", pci=PCI):
    """`ends` is "succeeded!", "failed", or None for a reset of which nothing more is heard."""
    lines = [f"GPU reset begin!. Source:  {source}", "MODE2 reset"]
    if ends == "succeeded!":
        lines.append("GPU reset succeeded, trying to resume")
    if ends:
        lines.append(f"GPU reset(1) {ends}")
    return driver(seconds, *lines, pci=pci)


def ring_timeout(seconds):
    lines = driver(
        seconds,
        "Dumping IP State",
        "ring comp_1.1.0 timeout, signaled seq=1000, emitted seq=1002",
        " Process server pid 4242 thread server pid 4242",
        "Starting comp_1.1.0 ring reset",
        "Ring comp_1.1.0 reset succeeded",
    )
    wedged = f"amdgpu {PCI}: [drm] device wedged, but recovered through reset"
    return [*lines, (seconds + 0.001, wedged)]


def freed_buffer(seconds):
    return driver(seconds, "Freeing queue vital buffer 0x7f3a10000000, queue evicted", pci=None)


def crash(seconds=0):
    """A shader's write faults. 2 s later MES hangs, and the GPU is reset and recovers."""
    after = seconds + 2
    return fault(seconds) + mes_hang(after) + reset(after + 0.001) + freed_buffer(after + 0.002)


def _wall(seconds):
    return STARTED + datetime.timedelta(seconds=seconds)


def _boot(seconds):
    return f"[{BOOTED_AT + seconds:12.6f}]"


def _each(spell):
    return lambda story: "".join(f"{spell(seconds, text)}\n" for seconds, text in story)


def _human(story):
    lines, last = [], None
    for seconds, text in story:
        is_new_minute = last is None or _wall(seconds).minute != _wall(last).minute
        stamp = f"{_wall(seconds):%b%d %H:%M}" if is_new_minute else f"{seconds - last:+11.6f}"
        lines.append(f"[{stamp}] {text}\n")
        last = seconds
    return "".join(lines)


def _json(seconds, text):
    entry = {
        "__REALTIME_TIMESTAMP": str(STARTED_NS // 1000 + round(seconds * 1e6)),
        "__MONOTONIC_TIMESTAMP": str(round((BOOTED_AT + seconds) * 1e6)),
        "_BOOT_ID": BOOT_ID,
        "_HOSTNAME": "node1",
        "_TRANSPORT": "kernel",
        "PRIORITY": "3",
        "MESSAGE": text,
    }
    return json.dumps(entry, separators=(",", ":"))


def _kmsg(seconds, text):
    escaped = text.replace("\t", "\\x09")
    return f"3,77,{round((BOOTED_AT + seconds) * 1e6)},-;{escaped}\n SUBSYSTEM=pci"


def _newest_first(spell):
    return lambda story: spell(story[::-1])


def _among_others(story):
    others = (
        "sshd[99]: Accepted publickey for alice\n",
        "Xorg[7]: amdgpu 0000:0a:00.0: amdgpu: GPU reset begin!\n",
        "kernel: usb 1-1: new high-speed USB device number 3\n",
    )
    return "".join(
        journal([(seconds, text)]) + f"{_wall(seconds):%b %d %T} node1 {others[n % 3]}"
        for n, (seconds, text) in enumerate(story)
    )


def _numbered(spell, template):
    return lambda story: "".join(
        template.format(n) + line for n, line in enumerate(spell(story).splitlines(True), 98)
    )


dmesg = _each(lambda s, text: f"{_boot(s)} {text}")
journal = _each(lambda s, text: f"{_wall(s):%b %d %T} node1 kernel: {text}")
journal_iso = _each(lambda s, text: f"{_wall(s):%FT%T.%f}+00:00 node1 kernel: {text}")
no_times = _each(lambda s, text: text)

SPELLINGS = {
    "dmesg": dmesg,
    "dmesg -T": _each(lambda s, text: f"[{_wall(s):%a %b %d %T %Y}] {text}"),
    "dmesg -H": _human,
    "dmesg -H with commas": lambda story: re.sub(r"(\+\d+)\.", r"\1,", _human(story)),
    "dmesg -r": _each(lambda s, text: f"<3>{_boot(s)} {text}"),
    "dmesg iso -x": _each(lambda s, text: f"kern  :err   : {_wall(s):%FT%T,%f}+00:00 {text}"),
    "dmesg in colour": _each(lambda s, text: f"\x1b[32m{_boot(s)} \x1b[0m\x1b[31m{text}\x1b[0m"),
    "dmesg with caller ids": _each(lambda s, text: f"{_boot(s)}[ T1234] {text}"),
    "dmesg through pdsh": _each(lambda s, text: f"node1: {_boot(s)} {text}"),
    "linux 7": lambda story: dmesg(story).replace(".0: amdgpu: ", ".0: "),
    "journal": journal,
    "journal in Czech": lambda story: journal(story).replace("Jan ", "led "),
    "journal in Japanese": lambda story: journal(story).replace("Jan ", " 1月 "),
    "journal in an unknown language": lambda story: journal(story).replace("Jan ", "tammi "),
    "journal with no host": lambda story: journal(story).replace(" node1", ""),
    "journal short-iso": _each(lambda s, text: f"{_wall(s):%FT%T}+0000 node1 kernel: {text}"),
    "journal short-iso-precise": journal_iso,
    "journal short-full": _each(lambda s, text: f"{_wall(s):%a %F %T} UTC node1 kernel: {text}"),
    "journal short-unix": _each(lambda s, text: f"{_wall(s).timestamp():f} node1 kernel: {text}"),
    "journal short-monotonic": _each(lambda s, text: f"{_boot(s)} node1 kernel: {text}"),
    "journal json": _each(_json),
    "journal json-pretty": _each(lambda s, text: json.dumps(json.loads(_json(s, text)), indent=8)),
    "journal cat": no_times,
    "journal -r": _newest_first(journal),
    "journal cat -r": _newest_first(no_times),
    "the whole journal": _among_others,
    "kern.log": _each(lambda s, text: f"{_wall(s):%FT%T.%f}+00:00 node1 kernel: {_boot(s)} {text}"),
    "old kern.log": _each(lambda s, text: f"{_wall(s):%b %d %T} node1 kernel: {_boot(s)} {text}"),
    "/dev/kmsg": _each(_kmsg),
    "quoted, newest first": _numbered(_newest_first(journal), "> "),
    "numbered by grep": _numbered(dmesg, "{}:"),
    "numbered by grep, with no times": _numbered(no_times, "{}:"),
    "grep over files": _numbered(journal_iso, "/var/log/kern.log.1:{}:"),
    "in a thread": lambda story: f"It crashed:\n```\n$ sudo dmesg\n{dmesg(story)}```\nAny ideas?",
    "from Windows": lambda story: dmesg(story).replace("\n", "\r\n").replace("\t", "    "),
}


def without_prefixes(story):
    """The story as a paste from which the driver's own prefixes have been cut."""
    return no_times([(s, text.rpartition("amdgpu: ")[2]) for s, text in story])


def save(folder, text, name="kernel.log"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def report_on_files(*paths, **selection):
    with tracer.read(*paths, **selection) as recording:
        return analyse(recording)


def report_on_text(folder, text):
    return report_on_files(save(folder, text))


def recorded(story):
    """The story as the records of a live trace."""
    return [r.KernelLog(time_ns=round(seconds * S), level=3, text=text) for seconds, text in story]


def live_header(**fields):
    """The header of a recording that read the kernel log, and began at the stories' second 0."""
    defaults = {
        "gpus": GPUS,
        "kernel": "6.18.0",
        "start_unix_ns": STARTED_NS,
        "settings": {"kfd": {"coverage": "all"}, "context": {"kernel_log": True}},
    }
    return header(**defaults | fields)


def after_boot(records):
    """The records of a recording whose clock, like dmesg's, began `BOOTED_AT` earlier."""
    return [attrs.evolve(each, time_ns=each.time_ns + BOOTED_AT * S) for each in records]
