"""Keeps the Python fuzzers working between runs of `nox -s fuzz`."""

import runpy

import pytest

from support import TESTS


@pytest.mark.parametrize("path", sorted(TESTS.glob("fuzz/fuzz_*.py")), ids=lambda path: path.stem)
def test_a_fuzzer_passes_on_its_seeds(path):
    fuzzer = runpy.run_path(str(path))
    seeds = fuzzer["seeds"]()
    assert seeds
    for seed in seeds:
        fuzzer["check"](seed)
        fuzzer["check"](seed[: len(seed) // 2])
