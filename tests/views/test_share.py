"""The Markdown for a public bug report: what it has, and what it must never have."""

import os

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracer
from support.report import BASE, HOSTILE, MIB, PID, S, ping_pong, process, report_on, troubled
from tracer import records as r
from tracer.analysis import analyse
from tracer.views.report import share
from tracer.views.report.privacy import Scrubber

COMMAND = (
    *("/home/mariana/bin/python", "finetune_v2.py", "--model=/data/acme/falcon9.gguf"),
    *("--project", "moonshot", "--mode", "memory", "--epochs", "3", "HSA_XNACK=1"),
)
JOURNAL = """\
Jan 15 07:00:00 {host} kernel: Linux version 6.12.9-amd64 (bob@builder.acme.example) (gcc) #1 SMP
Jan 15 07:00:00 {host} kernel: Command line: root=/dev/sda1 amdgpu.cwsr_enable=0
Jan 15 08:00:00 {host} kernel: {gpu} [gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:32770)
Jan 15 08:00:00 {host} kernel: {gpu}  Process {name} pid 4242 thread {name} pid 4242
Jan 15 08:00:00 {host} kernel: {gpu}   in page starting at address 0x00007f3a00100000 from client 10
Jan 15 08:00:00 {host} kernel: {gpu} GCVM_L2_PROTECTION_FAULT_STATUS:0x00841051
Jan 15 08:00:00 {host} kernel: {gpu} \t Faulty UTCL2 client ID: TCP (0x8)
"""


def report_of_log(tmp_path, host, name):
    path = tmp_path / "kernel.log"
    path.write_text(JOURNAL.format(host=host, name=name, gpu="amdgpu 0000:0a:00.0: amdgpu:"))
    with tracer.read(path) as log:
        return analyse(log)


@pytest.fixture(scope="module")
def private():
    """A recording with private details in every place that outside text can reach."""
    events = process("moonshot-train", job="acme-7", container="f00dfeedf00d") + ping_pong(S, 50)
    events += [
        r.Mapping(time_ns=0, pid=PID, address=BASE, size_bytes=2 * MIB, path="/data/acme/a b.bin"),
        r.Notice(time_ns=0, topic="x", text="cannot read /home/mariana/.cache on gpu07"),
        r.KernelLog(time_ns=5 * S, text="amdgpu: GPU reset begin! for mariana on GPU07"),
    ]
    return report_on(events, host="gpu07.lab.acme.example", command=COMMAND)


def test_a_kernel_log_gives_findings_versions_and_its_lines(tmp_path):
    text = share.render(report_of_log(tmp_path, "rack3-gpu07", "python"))
    assert text.startswith("## On GPU 0000:0a:00.0, a shader of python (4242) wrote to")
    for wanted in "(`vm-fault`)", "Jan 15 08:00:00", "6.12.9-amd64", "cwsr_enable=0", "Advice":
        assert wanted in text
    assert "GCVM_L2_PROTECTION_FAULT_STATUS:0x00841051" in text.split("```")[1]
    for unwanted in "rack3", "bob", "acme", "\\t", str(tmp_path):
        assert unwanted not in text


def test_whoever_makes_the_report_is_hidden_too(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "zoe")
    text = share.render(report_of_log(tmp_path, "localhost", "zoe_train"))
    assert "zoe" not in text and "USER_train" in text
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "zoes-laptop2", "", "", "")))
    assert Scrubber(report_on([]))("on zoes-laptop2.") == "on HOST."


def test_a_host_with_a_common_name_spoils_no_remedy():
    remedy = "sysctl vm.compact_unevictable_allowed=0"
    assert Scrubber(report_on([], host="vm"))(remedy) == remedy


def test_nothing_private_is_left_anywhere(private):
    text = share.render(private)
    assert "ping-pong" in text and "PATH/a b.bin" in text
    for secret in ["mariana", "gpu07", "acme", "moonshot", "falcon9", "finetune", "f00dfeed"]:
        assert secret not in text.lower()
    assert "/home" not in text


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("main (finetune_v2.py:19)", "main (ARGUMENT:19)"),
        ("in /data/acme/falcon9.gguf.", "in PATH/ARGUMENT."),
        ("in /scratch/kim/lib/libx.so, /gpfs/kim", "in PATH/libx.so, PATH"),
        ("~kim/x and file:///home/kim/y.c", "PATH and file:PATH/y.c"),
        ("path=/dev/shm/kim_1", "path=PATH"),
        ("/usr/lib/mariana/x.so", "/usr/lib/USER/x.so"),
        ("mariana2 on GPU07, n2.lab.acme.example", "USER2 on HOST, n2.HOST"),
        ("kim@example.org", "USER@HOST"),
        ("finetune_... was cut", "ARGUMENT... was cut"),
    ],
)
def test_details_are_found_inside_sentences(private, text, scrubbed):
    assert Scrubber(private)(text) == scrubbed


@pytest.mark.parametrize(
    "advice",
    [
        "Set HSA_XNACK=1, and keep managed memory on one side: 3 GiB/s.",
        "echo never > /sys/kernel/mm/transparent_hugepage/enabled, in /opt/rocm-7.2/lib",
        "See https://rocm.docs.amd.com/en/latest, or run kfd-tracer record -- ./app as root...",
    ],
)
def test_advice_stays_as_it_is(private, advice):
    assert Scrubber(private)(advice) == advice


def test_hosts_stay_apart(tmp_path):
    one, two = (report_of_log(tmp_path, host, "python") for host in ("ash", "ash2"))
    both = attrs.evolve(one, hosts=one.hosts + two.hosts, incidents=one.incidents + two.incidents)
    text = share.render(both)
    assert "On HOST-1" in text and "On HOST-2" in text and "ash" not in text


def test_outside_text_makes_no_markup():
    name = f"{HOSTILE}|[x](y)```"
    text = share.render(report_on(troubled(name), simulated=True))
    assert text.startswith("## \\[simulated\\]") and text.replace("\n", "").isprintable()
    prose = "".join(text.split("\n````")[::2])
    assert "\\<img" in prose and "<img" not in prose.replace("\\<img", "")
    assert "[x](y)" not in prose


@settings(max_examples=100)
@given(st.text("ab/.@~ -_:İ", max_size=30), st.text("ab/.@~ -_:İ", max_size=30))
def test_a_host_name_survives_no_surroundings(private, before, after):
    assert "gpu07" not in Scrubber(private)(f"{before} gpu07 {after}")
