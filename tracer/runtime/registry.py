"""Which GPU code was where, and when."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self

import attrs

from tracer.records import CodeObjectLoad, CodeObjectUnload, KernelSymbol, ProcessExit, Record
from tracer.records.batch import Batch

# Past this, the objects that were unloaded longest ago are forgotten, and then the oldest loaded.
MAX_BYTES = 128 << 20
_OVERHEAD_BYTES = 400
_DESCRIPTOR_BYTES = 64


@attrs.frozen(kw_only=True)
class Location:
    """The code object that holds a GPU address, and the address's offset in it.

    `kernel` is None unless the address is in a kernel that has been dispatched.
    """

    code_object: CodeObjectLoad
    offset_bytes: int
    kernel: KernelSymbol | None


@attrs.define(eq=False)
class _Object:
    """One code object and its kernels. `size_bytes` is the memory that we use for them."""

    load: CodeObjectLoad
    size_bytes: int
    unload_ns: int | None = None
    is_loaded: bool = True
    kernels: dict[int, KernelSymbol] = attrs.field(factory=dict)

    def holds(self, address: int, time_ns: int | None) -> bool:
        if not 0 <= address - self.load.address < (self.load.size_bytes or 1):
            return False
        if time_ns is None:
            return self.is_loaded
        ended = self.unload_ns is not None and self.unload_ns <= time_ns
        return (self.load.time_ns or 0) <= time_ns and not ended

    def kernel_at(self, address: int) -> KernelSymbol | None:
        for kernel in self.kernels.values():
            if 0 <= address - kernel.descriptor_address < _DESCRIPTOR_BYTES:
                return kernel
            if kernel.address is not None and 0 <= address - kernel.address < (
                kernel.size_bytes or 1
            ):
                return kernel
        return None


class Listener:
    """Callbacks that `CodeObjects.listen` has set up. `close`, or its `with` block, ends them."""

    def __init__(self, registry: "CodeObjects", callbacks: dict[type[Record], Any]) -> None:
        self._registry, self._callbacks = registry, callbacks

    def close(self) -> None:
        """No callback begins after this. It may be called from one, and more than once."""
        with self._registry._lock:
            self._registry._listeners.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tell(self, record: Record) -> None:
        callback = self._callbacks[type(record)]
        if callback and self in self._registry._listeners:
            try:
                callback(record)
            except Exception:
                self.close()
                logging.getLogger("tracer").exception("a code object listener failed, and has left")


class CodeObjects:
    """The code objects of one trace's processes. Any thread may use it.

    `sources.Runtime` keeps one up to date. For a recording, give `add` its batches or records.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._listeners: dict[Listener, None] = {}
        self._loaded: dict[int, dict[int, _Object]] = {}  # by pid, then by id
        self._known: dict[int, dict[_Object, None]] = {}  # by pid, oldest first
        self._unloaded: deque[_Object] = deque()
        self._size_bytes = 0

    def listen(
        self,
        *,
        on_load: Callable[[CodeObjectLoad], object] | None = None,
        on_unload: Callable[[CodeObjectUnload], object] | None = None,
        replay: bool = True,
    ) -> Listener:
        """Call back for each load and unload; with `replay`, first for what is loaded already.

        Callbacks run in the thread that adds the records, which for a live trace is the trace's,
        so keep them short. One that raises is logged, and its listener leaves.
        """
        listener = Listener(self, {CodeObjectLoad: on_load, CodeObjectUnload: on_unload})
        with self._lock:
            self._listeners[listener] = None
            for load in self.loaded() if replay else ():
                listener._tell(load)
        return listener

    def loaded(self, pid: int | None = None) -> list[CodeObjectLoad]:
        """Return what is loaded now, in the process `pid` or in all, oldest first."""
        with self._lock:
            chosen = self._loaded.values() if pid is None else [self._loaded.get(pid, {})]
            loads = [found.load for objects in chosen for found in objects.values()]
        return sorted(loads, key=lambda load: load.time_ns or 0)

    def resolve(self, pid: int, address: int, *, time_ns: int | None = None) -> Location | None:
        """Return what a process had at a GPU address at `time_ns`, or has there now, if known."""
        with self._lock:
            candidates: Iterable[_Object] = reversed(
                self._loaded.get(pid, {}).values() if time_ns is None else self._known.get(pid, {})
            )
            for found in candidates:
                if found.holds(address, time_ns):
                    return Location(
                        code_object=found.load,
                        offset_bytes=address - found.load.address,
                        kernel=found.kernel_at(address),
                    )
        return None

    def add(self, records: Iterable[Record]) -> None:
        """Learn from records or a batch. A process's exit unloads what it still had."""
        if isinstance(records, Batch):
            records = records.records(CodeObjectLoad, CodeObjectUnload, KernelSymbol, ProcessExit)
        for record in records:
            with self._lock:
                if isinstance(record, CodeObjectLoad):
                    self._load(record)
                elif isinstance(record, CodeObjectUnload):
                    self._unload(record.pid, record.code_object_id, record.time_ns)
                elif isinstance(record, KernelSymbol):
                    self._add_kernel(record)
                elif isinstance(record, ProcessExit):
                    for number in list(self._loaded.get(record.pid, ())):
                        self._unload(record.pid, number, record.time_ns)
                self._make_room()

    def _tell(self, record: Record) -> None:
        for listener in list(self._listeners):
            listener._tell(record)

    def _load(self, load: CodeObjectLoad) -> None:
        before = self._loaded.get(load.pid, {}).get(load.code_object_id)
        if before:
            if before.load == load:  # each of a flight recorder's files repeats it
                return
            self._unload(load.pid, load.code_object_id, load.time_ns)  # the process has exec'd
        found = _Object(load, _OVERHEAD_BYTES + len(load.uri or ""))
        self._loaded.setdefault(load.pid, {})[load.code_object_id] = found
        self._known.setdefault(load.pid, {})[found] = None
        self._size_bytes += found.size_bytes
        self._tell(load)

    def _unload(self, pid: int, number: int, time_ns: int | None) -> None:
        found = self._loaded.get(pid, {}).get(number)
        if found:
            self._retire(found)
            found.unload_ns = time_ns
            self._tell(CodeObjectUnload(time_ns=time_ns, pid=pid, code_object_id=number))

    def _retire(self, found: _Object) -> None:
        pid = found.load.pid
        del self._loaded[pid][found.load.code_object_id]
        if not self._loaded[pid]:
            del self._loaded[pid]
        found.is_loaded = False
        self._unloaded.append(found)

    def _add_kernel(self, kernel: KernelSymbol) -> None:
        found = self._loaded.get(kernel.pid, {}).get(kernel.code_object_id)
        if found and kernel.descriptor_address not in found.kernels:
            found.kernels[kernel.descriptor_address] = kernel
            found.size_bytes += _OVERHEAD_BYTES + len(kernel.name)
            self._size_bytes += _OVERHEAD_BYTES + len(kernel.name)

    def _make_room(self) -> None:
        while self._size_bytes > MAX_BYTES:
            if not self._unloaded:
                of_fullest_process = max(self._loaded.values(), key=len)
                self._retire(next(iter(of_fullest_process.values())))
            found = self._unloaded.popleft()
            self._size_bytes -= found.size_bytes
            del self._known[found.load.pid][found]
            if not self._known[found.load.pid]:
                del self._known[found.load.pid]
