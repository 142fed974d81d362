"""A trace's frames, published to NATS JetStream."""

import trio

from tracer.errors import OutputError
from tracer.fleet import require_extra
from tracer.fleet.broker import Broker, PathName
from tracer.fleet.loop import open_loop
from tracer.recording.gaps import URGENT
from tracer.sinks.file import gather
from tracer.text import plural
from tracer.trace.channels import Batches
from tracer.trace.feed import LOGGER


class Nats:
    """Publish to `nats://[USER:PASSWORD@]HOST[:PORT][/STREAM]`, or `tls://`, exactly once.

    The trace never waits for the broker. Up to `spool_bytes` wait in memory instead, and a `Lost`
    record counts what had no room. At the end it goes on for as long as the broker takes something
    every `linger` seconds; whatever is then left is its error. It needs the `nats` extra.

    `credentials` is a .creds or nkey file; `ca`, `certificate` and `key` are PEM files.
    """

    spans = False

    def __init__(
        self,
        url: str,
        *,
        credentials: PathName | None = None,
        ca: PathName | None = None,
        certificate: PathName | None = None,
        key: PathName | None = None,
        spool_bytes: int = 64 << 20,
        linger: float = 8.0,
    ) -> None:
        if spool_bytes < 1 or not linger > 0:
            raise ValueError("the spool's size and linger must be positive")
        self._broker = Broker(url, credentials=credentials, ca=ca, certificate=certificate, key=key)
        self._spool_bytes, self._linger = spool_bytes, linger
        require_extra()

    async def __call__(
        self, batches: Batches, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        from tracer.fleet.publisher import Publisher

        # A wrong file is found out before the job starts. The broker is not waited for.
        await trio.to_thread.run_sync(self._broker.options, abandon_on_cancel=True)
        publisher = Publisher(self._broker, self._spool_bytes)

        def account() -> str:
            count = publisher.given_up + batches._missed_records + (publisher.unconfirmed or 0)
            return f"gave up {plural(count, 'record')} that {self._broker} did not take"

        try:
            async with open_loop() as loop, trio.open_nursery() as nursery:
                nursery.start_soon(publisher.keep_sending, loop)
                nursery.start_soon(publisher.keep_telling)
                task_status.started()
                async for joined in gather(batches, urgent=URGENT):
                    for batch in joined:
                        await publisher.add(batch)
                await publisher.drain(self._linger)
                nursery.cancel_scope.cancel()
        except BaseException:
            if publisher.unconfirmed is not None:
                LOGGER.warning("%s", account())
            raise
        if publisher.unconfirmed is not None:
            step = (
                "see the earlier warning"
                if publisher.failure
                else "it is silent, so check nats-server"
            )
            raise OutputError(f"{account()}: {step}") from publisher.failure
        if publisher.given_up or batches._missed_records:
            LOGGER.warning("%s: its readers are told where", account())
