"""Each GPU's counter blocks, as the user's aqlprofile library and counter definitions give them."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import attrs

from tracer.errors import UnavailableError
from tracer.runtime.definitions import Definitions, read_definitions

TIMEOUT_S = 60
_RUNTIME = "libhsa-runtime64.so.1"


@attrs.frozen(kw_only=True)
class CounterBlock:
    """A part of a GPU that has counters, such as SQ or TCC.

    It can count `limit` events at once, and the GPU has `instances` copies of it. `counters` has
    the id of each event that ROCm's definitions name.
    """

    gpu_id: int | None
    architecture: str
    name: str
    limit: int
    instances: int
    counters: dict[str, int]


class Chip(NamedTuple):
    """One GPU's counter blocks by name. `numbers` has aqlprofile's number for each."""

    architecture: str
    blocks: dict[str, CounterBlock]
    numbers: dict[str, int]
    definitions: Definitions


def _installations(environment: Mapping[str, str]) -> list[Path]:
    return [Path(folder) for folder in (environment.get("ROCM_PATH"), "/opt/rocm") if folder]


def probe_command(environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the command whose output `parse_probe` takes, and its environment."""
    script = os.fspath(Path(__file__).with_name("probe.py"))
    runtimes = [_RUNTIME, *(f"{folder}/lib/{_RUNTIME}" for folder in _installations(environment))]
    if not environment.get("LD_LIBRARY_PATH"):  # the system's copy is the last resort
        runtimes.append(runtimes.pop(0))
    variables = {name: value for name, value in environment.items() if name != "HSA_TOOLS_LIB"}
    return [sys.executable, "-ISB", script, *runtimes], variables


def parse_probe(output: bytes, environment: Mapping[str, str]) -> list[Chip]:
    """Return the GPUs that probe.py printed, or raise UnavailableError with what it said."""
    try:
        answer = json.loads(output.splitlines()[-1])
    except (IndexError, ValueError):
        answer = None
    if not isinstance(answer, dict):
        answer = {
            "error": "the ROCm runtime crashed or hung when asked",
            "remedy": "check that rocminfo works",
        }
    if "error" in answer:
        raise UnavailableError(f"no GPU counters: {answer['error']}", remedy=answer.get("remedy"))
    folders = _installations(environment)
    folders.insert(-1, Path(answer["folder"]).parent)
    architectures = {gpu["architecture"] for gpu in answer["gpus"]}
    definitions = read_definitions(architectures, folders, environment)
    chips = []
    for gpu in answer["gpus"]:
        architecture = gpu["architecture"]
        defined = definitions[architecture]
        blocks = {
            block["name"]: CounterBlock(
                gpu_id=gpu["gpu_id"],
                architecture=architecture,
                name=block["name"],
                limit=block["limit"],
                instances=block["instances"],
                counters={n: id for n, (b, id) in defined.events.items() if b == block["name"]},
            )
            for block in gpu["blocks"]
        }
        numbers = {block["name"]: block["id"] for block in gpu["blocks"]}
        chips.append(Chip(architecture, blocks, numbers, defined))
    return chips


def find_chips() -> list[Chip]:
    """Ask this machine's ROCm about its GPUs, in a process of its own."""
    command, variables = probe_command(os.environ)
    try:
        output = subprocess.run(
            command, env=variables, input=b"", capture_output=True, timeout=TIMEOUT_S
        ).stdout
    except subprocess.TimeoutExpired:
        output = b""
    return parse_probe(output, os.environ)


def list_counter_blocks() -> list[CounterBlock]:
    """Return every GPU's counter blocks. This starts the ROCm runtime in another process.

    It raises UnavailableError without ROCm's runtime and its aqlprofile library.
    """
    return [block for chip in find_chips() for block in chip.blocks.values()]
