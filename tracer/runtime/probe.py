"""The script that asks the user's ROCm about its GPUs' counter blocks, and prints JSON.

It runs in a process of its own: starting the runtime is slow, may crash, and cannot be undone.
It imports nothing of ours. Its arguments are the runtime libraries to try.
"""

import ctypes
import json
import os
import struct
import sys
from typing import Any

AQLPROFILE = "libhsa-amd-aqlprofile64.so"
# Every name that some chip's block has. The library says which of them this chip knows.
BLOCKS = """
    ATC ATCL2 ATC_L2 CHA CHC CPC CPF CPG GCEA GCR GCUTCL2 GCVML2 GDS GL1A GL1C GL2A GL2C GRBM GRBMA
    GRBMH GRBMSE GRBM_SE GUS MCARB MCHUB MCMCBVM MCSEQ MCVML2 MCXBAR MC_VM_L2 MMEA RLC RPB SDMA SPI
    SQ SQCS SQG SQ_CS SRBM SX TA TCA TCC TCP TD UMC UTCL1
"""
# The first blocks have fixed numbers in the library's interface.
NUMBERED_BLOCKS = "CPC CPF GDS GRBM GRBMSE SPI SQ SQCS SRBM SX TA TCA TCC TCP TD"
_NAME, _DEVICE, _GPU_ID, _IS_GPU = 0, 17, 0xA112, 1
_BLOCK_LIMIT, _BLOCK_ID = 4, 5
_MAX_INSTANCES, _MAX_LIMIT = 1024, 64


class _Query(ctypes.Structure):
    """We give a block's name, and the library fills in the rest."""

    _fields_ = (("name", ctypes.c_char_p), ("id", ctypes.c_uint32), ("instances", ctypes.c_uint32))


def _load(names: list[str]) -> ctypes.CDLL | None:
    for name in names:
        try:
            return ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
        except OSError:
            continue
    return None


def _folder_of(stem: str) -> str:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            if stem in line:
                return os.path.dirname(line.split(None, 5)[5])
    return ""


def _blocks(library: ctypes.CDLL, agent: int) -> list[dict[str, Any]]:
    get_info, found = library.hsa_ven_amd_aqlprofile_get_info, []
    for name in BLOCKS.split():
        query, limit, event = _Query(name.encode()), ctypes.c_uint32(), (ctypes.c_uint32 * 3)()
        profile = struct.pack("=QQQQ48x", agent, 0, ctypes.addressof(event), 1)
        if get_info(profile, _BLOCK_ID, ctypes.byref(query)) or not query.instances:
            continue
        event[0] = query.id
        if not get_info(profile, _BLOCK_LIMIT, ctypes.byref(limit)) and limit.value:
            found.append(
                {"name": name, "id": query.id, "instances": query.instances, "limit": limit.value}
            )
    return found


def _blocks_by_trial(library: ctypes.CDLL, agent: int) -> list[dict[str, Any]]:
    """For a library that will not name its blocks: see which events it takes, and how many."""

    def exists(block: int, instance: int) -> bool:
        event, valid = struct.pack("=III", block, instance, 0), ctypes.c_bool()
        validate = library.hsa_ven_amd_aqlprofile_validate_event
        return not validate(ctypes.c_uint64(agent), event, ctypes.byref(valid)) and valid.value

    def fits(block: int, count: int) -> bool:
        events = (ctypes.c_uint32 * (3 * count))(
            *(n for id in range(count) for n in (block, 0, id))
        )
        profile = (ctypes.c_uint64 * 10)(agent, 0, ctypes.addressof(events), count)
        return not library.hsa_ven_amd_aqlprofile_start(profile, None)

    found = []
    for block, name in enumerate(NUMBERED_BLOCKS.split()):
        instances = next((n for n in range(_MAX_INSTANCES) if not exists(block, n)), 0)
        if not instances:
            continue
        limit = next((n for n in range(_MAX_LIMIT) if not fits(block, n + 1)), 0)
        if limit:
            found.append({"name": name, "id": block, "instances": instances, "limit": limit})
    return found


def _failure(cause: str, remedy: str) -> dict[str, Any]:
    return {"error": cause, "remedy": remedy}


def _ask(runtimes: list[str]) -> dict[str, Any]:
    hsa = _load(runtimes)
    if hsa is None:
        return _failure(
            "libhsa-runtime64.so.1 was not found", "set ROCM_PATH to your ROCm's folder"
        )
    status = hsa.hsa_init()
    if status:
        return _failure(f"the ROCm runtime does not start ({status:#x})", "see kfd-tracer doctor")
    folder = _folder_of("libhsa-runtime64")
    library = _load([AQLPROFILE, f"{folder}/{AQLPROFILE}", f"{folder}/{AQLPROFILE}.1"])
    if library is None:
        return _failure(f"{AQLPROFILE} was not found", "install ROCm's hsa-amd-aqlprofile package")

    def info(agent: int, attribute: int) -> bytes:
        answer = ctypes.create_string_buffer(64)
        hsa.hsa_agent_get_info(ctypes.c_uint64(agent), attribute, answer)
        return answer.raw

    def number(agent: int, attribute: int) -> int:
        return int.from_bytes(info(agent, attribute)[:4], sys.byteorder)

    agents: list[int] = []

    def add_agent(agent: int, _: object) -> int:
        agents.append(agent)
        return 0

    visitor = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, ctypes.c_void_p)
    hsa.hsa_iterate_agents(visitor(add_agent), None)
    gpus = [
        {
            "gpu_id": number(agent, _GPU_ID) or None,
            "architecture": info(agent, _NAME).partition(b"\0")[0].decode(errors="replace"),
            "blocks": _blocks(library, agent) or _blocks_by_trial(library, agent),
        }
        for agent in agents
        if number(agent, _DEVICE) == _IS_GPU
    ]
    return {"folder": folder, "gpus": gpus}


if __name__ == "__main__":
    os.write(1, f"\n{json.dumps(_ask(sys.argv[1:]))}\n".encode())
    os._exit(0)
