"""Choosing records by kind, process, GPU and duration, without building them."""

from collections.abc import Collection
from operator import and_

import attrs

from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.stream import Lost
from tracer.records.table import Table


@attrs.frozen(kw_only=True)
class Filter:
    """Keeps what meets every condition that is given.

    A record that names no process passes `pids`, and one that names no GPU passes `gpu_ids`: a
    reset concerns everybody. `min_duration_ns` keeps the spans that lasted so long or have no
    known end, and `Lost`.
    """

    kinds: Collection[type[Record]] = ()
    pids: Collection[int] = ()
    gpu_ids: Collection[int] = ()
    min_duration_ns: int | None = None

    def __call__(self, batch: Batch) -> Batch:
        if self.kinds:
            batch = batch.only(self.kinds)
        if self.pids or self.gpu_ids or self.min_duration_ns is not None:
            batch = batch.where(self._choose)
        return batch

    def _choose(self, table: Table) -> bytes | bool:
        masks = []
        if (least := self.min_duration_ns) is not None and table.kind is not Lost:
            if "duration_ns" not in table.columns:
                return False
            masks.append(bytes(ns is None or ns >= least for ns in table.values("duration_ns")))
        if self.pids and "pid" in table.columns:
            masks.append(bytes(map({*self.pids, None}.__contains__, table.values("pid"))))
        gpus = [name for name in ("gpu_id", "src_gpu_id", "dst_gpu_id") if name in table.columns]
        if self.gpu_ids and gpus:
            wanted = {*self.gpu_ids, None}
            rows = zip(*map(table.values, gpus), strict=True)
            masks.append(bytes(not wanted.isdisjoint(row) for row in rows))
        while len(masks) > 1:
            masks.append(bytes(map(and_, masks.pop(), masks.pop())))
        return masks[0] if masks else True
