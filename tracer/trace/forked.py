"""Letting a forked child carry on in its copy of the trio loop, without the trace.

The child inherits the loop with all of our tasks in it, and shares the loop's epoll and wake-up
sockets with the parent. Left so, it would take the parent's wake-ups, and our tasks would wait for
threads that a child does not have. Their clean-up would even end the parent's command.

So in the child the loop gets descriptors of its own, and our tasks never run again, not even when
the interpreter exits. trio has no public way to do either. Should its insides change, the child
merely keeps its loop as trio left it, and a test says so.
"""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Iterator
from typing import Any

import trio

from tracer.files import forks

# Each running trace's nursery, and the thread whose loop runs it.
_running: dict[trio.Nursery, int] = {}


@contextlib.contextmanager
def kept_from_children(nursery: trio.Nursery) -> Iterator[None]:
    """In a child that is forked inside this block, make the nursery an empty one."""
    _running[nursery] = threading.get_ident()
    try:
        yield
    finally:
        _running.pop(nursery, None)


class _NeverRuns:
    """Stands in for a task's context, through which trio takes each of the task's steps."""

    def run(self, *_: object) -> object:
        waiting = trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        return waiting.send(None)


def _tasks_under(nursery: trio.Nursery) -> Iterator[Any]:
    for task in nursery.child_tasks:
        yield task
        for inner in task.child_nurseries:
            yield from _tasks_under(inner)


def _abandon_tasks(nursery: Any, runner: Any) -> None:
    for task in list(_tasks_under(nursery)):
        forks.never_clean_up(task)
        task.context, task._abort_func = _NeverRuns(), None
        runner.tasks.discard(task)
    nursery._children.clear()


def _wake_up_pairs(runner: Any) -> list[tuple[int, int]]:
    pairs = runner.io_manager._force_wakeup, runner.entry_queue.wakeup
    return [(pair.wakeup_sock.fileno(), pair.write_sock.fileno()) for pair in pairs]


def _renew_descriptors(runner: Any) -> None:
    """Put new descriptors under the loop's numbers, and wait again for what it waited for."""
    pairs = _wake_up_pairs(runner)
    for numbers in pairs:
        for number, end in zip(numbers, socket.socketpair(), strict=True):
            with end:
                end.setblocking(False)
                os.dup2(end.fileno(), number, inheritable=False)
    epoll = runner.io_manager._epoll
    with select.epoll() as new:
        os.dup2(new.fileno(), epoll.fileno(), inheritable=False)
    epoll.register(pairs[0][0], select.EPOLLIN)
    for fd, waiters in runner.io_manager._registered.items():
        if waiters.current_flags:
            with contextlib.suppress(OSError):  # one of ours, which is /dev/null by now
                epoll.register(fd, waiters.current_flags | select.EPOLLONESHOT)


def _leave_behind() -> None:
    inherited = dict(_running)
    _running.clear()
    for nursery, thread in inherited.items():
        with contextlib.suppress(AttributeError, OSError):
            task: Any = nursery.parent_task
            runner = task._runner
            _abandon_tasks(nursery, runner)
            if thread == threading.get_ident():
                _renew_descriptors(runner)
            else:  # that loop's thread is gone
                sockets = [fd for pair in _wake_up_pairs(runner) for fd in pair]
                forks.point_at_null([runner.io_manager._epoll.fileno(), *sockets])


os.register_at_fork(after_in_child=_leave_behind)
