"""Choosing records by kind, process, GPU and duration, without building them."""

import functools
import operator
from collections.abc import Collection

import attrs

from tracer.records import roles
from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.schema import fields
from tracer.records.table import Table

_GPU_FIELDS = ("gpu_id", "src_gpu_id", "dst_gpu_id")


@attrs.frozen(kw_only=True)
class Filter:
    """Call it with a batch, to keep the records that meet every condition that is given.

    A record that concerns everybody, such as a reset, passes `pids`, and one that names no GPU
    passes `gpu_ids`. `min_duration_ns` keeps the spans that lasted so long or have no known end.
    Only `kinds` can hide a record of loss.
    """

    kinds: Collection[type[Record]] = ()
    pids: Collection[int] = ()
    gpu_ids: Collection[int] = ()
    min_duration_ns: int | None = None
    _threads: roles.Threads = attrs.field(init=False, eq=False, repr=False)

    @_threads.default
    def _no_threads_yet(self) -> roles.Threads:
        return roles.Threads(self.pids)

    def __call__(self, batch: Batch) -> Batch:
        if self.pids:
            self._threads.learn(batch)
        if self.kinds:
            batch = batch.only(self.kinds)
        if self.pids or self.gpu_ids or self.min_duration_ns is not None:
            batch = batch.where(self._choose)
        return batch

    def _choose(self, table: Table) -> bytes | bool:
        choices = self._by_duration(table), self._by_process(table), self._by_gpu(table)
        if False in choices:
            return False
        masks = [choice for choice in choices if isinstance(choice, bytes)]
        return functools.reduce(_in_both, masks) if masks else True

    def _by_duration(self, table: Table) -> bytes | bool:
        least_ns = self.min_duration_ns
        if least_ns is None or table.kind in roles.LOSS:
            return True
        if "duration_ns" not in fields(table.kind):
            return False
        return bytes(ns is None or ns >= least_ns for ns in table.values("duration_ns"))

    def _by_process(self, table: Table) -> bytes | bool:
        return roles.owned_by(table, self._threads.includes) if self.pids else True

    def _by_gpu(self, table: Table) -> bytes | bool:
        names = [name for name in _GPU_FIELDS if name in fields(table.kind)]
        if not self.gpu_ids or not names:
            return True
        wanted = {*self.gpu_ids, None}
        rows = zip(*map(table.values, names), strict=True)
        return bytes(not wanted.isdisjoint(row) for row in rows)


def _in_both(first: bytes, second: bytes) -> bytes:
    return bytes(map(operator.and_, first, second))
