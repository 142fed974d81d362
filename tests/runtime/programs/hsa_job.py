"""Five kernels and a copy on the HSA runtime, through ctypes."""

import ctypes
import os
import struct
from ctypes import byref, c_uint64, c_void_p

VISITOR = ctypes.CFUNCTYPE(ctypes.c_int, c_uint64, c_void_p)


def main():
    hsa = ctypes.CDLL("libhsa-runtime64.so.1")

    def call(name, *arguments):
        words = [c_uint64(word) if isinstance(word, int) else word for word in arguments]
        return getattr(hsa, f"hsa_{name}")(*words)

    def make(name, *arguments):
        made = c_uint64()
        assert call(name, *arguments, byref(made)) == 0, name
        return made.value

    def every(name, *arguments):
        found = []
        call(name, *arguments, VISITOR(lambda item, _: found.append(item) or 0), None)
        return found

    def allocate(agent):
        pool = every("amd_agent_iterate_memory_pools", agent)[0]
        memory = make("amd_memory_pool_allocate", pool, 4096, 0)
        assert call("amd_agents_allow_access", 1, byref(c_uint64(gpu)), None, memory) == 0
        return memory

    assert call("init") == 0
    cpu, gpu = every("iterate_agents")
    queue = make("queue_create", gpu, 64, 0, None, None, 2**32 - 1, 2**32 - 1)
    packets, doorbell = struct.unpack("8xQQ", ctypes.string_at(queue, 24))
    file = os.open(os.environ["ROCM_RIG_CODE_OBJECT"], os.O_RDONLY)
    reader = make("code_object_reader_create_from_file", file)
    executable = make("executable_create_alt", 1, 0, None)
    assert call("executable_load_agent_code_object", executable, gpu, reader, None, None) == 0
    assert call("executable_freeze", executable, None) == 0
    name = b"rig_shift.kd"
    symbol = make("executable_get_symbol_by_name", executable, name, byref(c_uint64(gpu)))
    kernel = make("executable_symbol_get_info", symbol, 22)
    host, device, done = allocate(cpu), allocate(gpu), make("signal_create", 5, 0, None)
    for _ in range(5):
        index = call("queue_add_write_index_relaxed", queue, 1)
        body = struct.pack("<4H2x3I8x2Q8xQ", 1, 64, 1, 1, 1024, 1, 1, kernel, host, done)
        ctypes.memmove(packets + 64 * index + 2, body, 62)
        ctypes.c_uint16.from_address(packets + 64 * index).value = 2 | 1 << 8
        call("signal_store_screlease", doorbell, index)
    copied = make("signal_create", 1, 0, None)
    after = byref(c_uint64(done))
    assert call("amd_memory_async_copy", device, gpu, host, cpu, 4096, 1, after, copied) == 0
    while call("signal_wait_scacquire", copied, 0, 0, 2**64 - 1, 0):
        pass


if __name__ == "__main__":
    main()
