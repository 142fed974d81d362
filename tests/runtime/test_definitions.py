"""Counter names from a ROCm installation, and checking a profile against several chips."""

import json

import pytest

from support.counter_definitions import LAYOUTS
from tracer import UnavailableError
from tracer.runtime import Profile, blocks
from tracer.runtime.definitions import read_definitions
from tracer.runtime.profile import check

CHIPS = ["gfx90a", "gfx942", "gfx950"]


def install(root, path, data):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_bytes(data)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_a_name_counts_only_on_the_chips_that_it_is_given_for(tmp_path, layout, encoding, newline):
    path, text = LAYOUTS[layout]
    install(tmp_path, path, text.replace("\n", newline).encode(encoding))
    found = read_definitions(CHIPS, [tmp_path], {})
    assert [found[chip].events for chip in CHIPS] == [
        {"SQ_WAVES": ("SQ", 4)},
        {"SQ_WAVES": ("SQ", 5)},
        {},
    ]
    assert found["gfx90a"].formulas == {"Twice": "2*SQ_WAVES"}


@pytest.mark.parametrize(
    ("layout", "data", "cause"),
    [
        ("keys", b"a: [\n", "not YAML at line"),
        ("keys", b"", "layout is not one"),
        ("keys", b"A: {architectures: {gfx90a: {block: SQ, event: -4}}}", "A has no valid id"),
        ("keys", b"A: {architectures: {gfx90a: {block: SQ, event: 4.5}}}", "A has no valid id"),
        ("keys", b"[" * 99 + b"]" * 99, "nested too deeply"),
        ("keys", b"[" * 200_000, "cannot read"),
        ("keys", b" " * (17 << 20), "over 16 MiB"),
        ("tags", b'<a "' * 200_000, "defines no counter"),
        ("tags", b"<" + b"a" * 500_000, "defines no counter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gives_its_cause(tmp_path, layout, data, cause):
    install(tmp_path, LAYOUTS[layout][0], data)
    found = read_definitions(["gfx90a"], [tmp_path], {})["gfx90a"]
    assert found.events == {}
    assert cause in found.problem


def chips(root):
    block = {"name": "SQ", "id": 6, "instances": 1, "limit": 2}
    gpus = [{"gpu_id": 1, "architecture": name, "blocks": [block]} for name in CHIPS]
    output = json.dumps({"folder": f"{root}/lib", "gpus": gpus}).encode()
    return blocks.parse_probe(b"the runtime's own chatter\n" + output, {})


def test_each_chip_gets_its_own_ids_and_none_is_guessed(tmp_path):
    install(tmp_path, LAYOUTS["lists"][0], LAYOUTS["lists"][1].encode())
    settings, problems = check(Profile(["SQ_WAVES", "SQ:4", "SQ:9"]), chips(tmp_path))
    assert settings == {"COUNTERS": "gfx90a 6 1 4 6 1 4 6 1 9"}
    assert "SQ block of gfx942 counts at most 2 at once, and 3" in problems[0]
    assert "no counter definitions for gfx950" in problems[1]


def test_ids_work_where_the_definitions_are_broken(tmp_path):
    install(tmp_path, LAYOUTS["lists"][0], b"{")
    assert check(Profile("SQ:4"), chips(tmp_path))[1] == []
    with pytest.raises(UnavailableError, match=r"not YAML.*BLOCK:ID"):
        check(Profile("SQ_WAVES"), chips(tmp_path))


@pytest.mark.parametrize("output", [b"", b"Segmentation fault", b"17"])
def test_a_runtime_that_crashes_is_one_line(output):
    with pytest.raises(UnavailableError, match="crashed or hung"):
        blocks.parse_probe(output, {})


@pytest.mark.parametrize(
    "options",
    [
        {"counters": []},
        {"counters": "SQ:"},
        {"counters": "SQ:-1"},
        {"counters": [f"SQ:{n}" for n in range(129)]},
        {"counters": "A", "kernels": "a\nb"},
        {"counters": "A", "kernels": "é" * 10_000},
        {"counters": "A", "dispatches": range(10)},
        {"counters": "A", "dispatches": range(1, 9, 2)},
        {"counters": "A", "dispatches": range(5, 5)},
    ],
)
def test_a_senseless_profile_is_refused(options):
    with pytest.raises(ValueError, match=r"counter|pattern|dispatches"):
        Profile(**options)
