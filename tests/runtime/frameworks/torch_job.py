"""For torchrun: the real PyTorch's DataLoader and gloo, with the GPU's work done by CuPy."""

import cupy
import torch
from cupy.cuda import nvtx

torch.distributed.init_process_group("gloo")
cupy.cuda.Device(0).synchronize()
data = torch.arange(8 << 18, dtype=torch.float32).reshape(8, -1)
for epoch in range(2):  # each forks its loaders from a process that has used the GPU
    nvtx.RangePush(f"epoch {epoch}")
    for batch in torch.utils.data.DataLoader(data, batch_size=2, num_workers=2):
        on_gpu = cupy.asarray(batch.numpy())
        cupy.add(on_gpu, on_gpu)
        assert (on_gpu.get() == batch.numpy()).all()
    nvtx.RangePop()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
