"""llama.cpp and torchrun on the ROCm rig, against its log. `nox -s frameworks` runs these."""

import json
import socket
import sys
from collections import Counter
from pathlib import Path

import gguf
import numpy as np

from support import cli
from support.runtime import NEWEST, Rig
from tracer.records import Allocation, Mark

WIDTH, LAYERS, WORDS = 256, 4, 256


def write_model(path):
    """A small llama whose weights are all zero, with no vocabulary."""
    model = gguf.GGUFWriter(path, "llama")
    model.add_context_length(4096)
    model.add_embedding_length(WIDTH)
    model.add_feed_forward_length(WIDTH)
    model.add_block_count(LAYERS)
    model.add_head_count(4)
    model.add_layer_norm_rms_eps(1e-5)
    model.add_vocab_size(WORDS)
    model.add_tokenizer_model("no_vocab")
    matrices, norms = ["token_embd", "output"], ["output"]
    for layer in range(LAYERS):
        parts = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
        matrices += [f"blk.{layer}.{part}" for part in parts]
        norms += [f"blk.{layer}.attn", f"blk.{layer}.ffn"]
    for name in matrices:
        model.add_tensor(f"{name}.weight", np.zeros((WIDTH, WIDTH), np.float16))
    for name in norms:
        model.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


def test_llama_cpp(tmp_path):
    rig = Rig(tmp_path, "sid", options=("--with", "llama"), ROCM_RIG_KERNEL_US=5)
    write_model(tmp_path / "model.gguf")
    # Debian's build seeks its parts in fixed folders, and its backends in the current one too.
    libraries = Path(rig.env["ROCM_RIG_WITH"], "lib")
    rig.env["LD_LIBRARY_PATH"] += f":{libraries / 'llama'}"
    (backends,) = libraries.glob("ggml/backends*")
    options = ["-ngl", 99, "-p", 0, "-n", 32, "-r", 1, "-t", 1]
    rig.record(["llama-bench", "-m", tmp_path / "model.gguf", *options], cwd=backends, timeout=500)
    kernels = rig.check_kernels()
    assert len(rig.calls_behind(kernels)) > 32 * LAYERS
    assert any("mul_mat" in kernel.name for kernel in kernels)
    assert "device" in {allocation.memory for allocation in rig.read(Allocation)}
    assert rig.notices() == []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_torchrun_with_a_dataloader(tmp_path):
    settings = {"CUPY_CACHE_DIR": tmp_path, "GLOO_SOCKET_IFNAME": "lo", "ROCM_RIG_EVICT_EVERY": 4}
    rig = Rig(tmp_path, NEWEST, options=("--cupy",), **settings)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    rig.record([*torchrun, Path(__file__).with_name("torch_job.py")], timeout=500)
    kernels = [kernel for kernel in rig.check_kernels() if kernel.name.startswith("cupy_add")]
    assert {call.name for call in rig.calls_behind(kernels)} == {"hipModuleLaunchKernel"}
    assert sorted(mark.name for mark in rig.read(Mark)) == 2 * ["epoch 0"] + 2 * ["epoch 1"]
    launches = Counter(kernel.pid for kernel in kernels)
    stalls = Counter(line["pid"] for line in rig.log("eviction"))
    report = json.loads(cli("report", "--json", rig.recording).stdout)
    workers = [process for process in report["processes"] if process["kernels"]]
    assert {worker["rank"]: launches[worker["pid"]] for worker in workers} == {0: 8, 1: 8}
    assert {worker["pid"]: worker["stalls"] for worker in workers} == stalls
    assert all(worker["name"] for worker in workers)
    assert rig.notices() == []
