"""A trace's frames, published to NATS JetStream."""

import trio

from tracer.errors import OutputError
from tracer.fleet import require_extra
from tracer.fleet.broker import Broker, PathName
from tracer.fleet.loop import open_loop
from tracer.records.roles import URGENT
from tracer.sinks.file import gather
from tracer.text import plural
from tracer.trace.channels import Batches
from tracer.trace.feed import LOGGER


class Nats:
    """A sink that sends every record, exactly once, to a NATS JetStream broker.

    `url` is `nats://[USER:PASSWORD@]HOST[:PORT][/STREAM]`, or `tls://` to insist on TLS.
    `credentials` is a .creds or nkey file; `ca`, `certificate` and `key` are PEM files. It needs
    the `nats` extra.

    The trace never waits for the broker. Up to `spool_bytes` wait in memory instead, and a `Lost`
    record counts what had no room. At the end it goes on for as long as the broker takes something
    every `linger` seconds, and raises OutputError if any record is then left. If it is cancelled,
    what was waiting is given up, and a warning says how much.
    """

    spans = False
    max_delay = 0.09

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
        self._spool_bytes = spool_bytes
        self._linger = linger
        require_extra()

    async def __call__(
        self, batches: Batches, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        from tracer.fleet.publisher import Publisher

        # A wrong file is found out before the job starts. The broker is not waited for.
        await trio.to_thread.run_sync(self._broker.options, abandon_on_cancel=True)
        publisher = Publisher(self._broker, self._spool_bytes)

        def account() -> str:
            missed = batches.statistics().missed_records
            count = publisher.given_up + missed + (publisher.unconfirmed or 0)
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
            remedy = "it is silent, so check nats-server"
            if publisher.failure:
                remedy = "see the earlier warning"
            raise OutputError(account(), remedy=remedy) from publisher.failure
        if publisher.given_up or batches.statistics().missed_records:
            LOGGER.warning("%s: its readers are told where", account())
