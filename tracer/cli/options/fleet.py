"""Many machines: --publish, and --from with a broker's URL."""

import math
from typing import Any, ClassVar

import attrs
import click

from tracer import sinks, sources
from tracer.cli import values
from tracer.cli.declare import option
from tracer.cli.plan import Plan
from tracer.fleet import is_broker_url
from tracer.text import SECOND_NS, parse_duration

_DEFAULT_HISTORY_S = 60.0


def _parse_history(text: str) -> float:
    if text == "all":
        return math.inf
    try:
        return parse_duration(text) / SECOND_NS
    except ValueError as error:
        raise ValueError(f"{error}, or all") from None


def _file_option(flag: str, text: str) -> Any:
    return option(flag, type=click.Path(), metavar="FILE", help=text)


@attrs.frozen(kw_only=True)
class FleetOptions:
    HEADING: ClassVar[str] = "Many machines, through a NATS broker"

    publish: str | None = option(
        "--publish",
        metavar="URL",
        help="Send the records to NATS JetStream at nats://HOST[:PORT][/STREAM], or tls://.",
    )
    spool_bytes: int | None = option(
        "--spool",
        type=values.SIZE,
        help="How much to keep in memory while the broker is away.  [default: 64M]",
    )
    history_s: float | None = option(
        "--history",
        metavar="DURATION|all",
        type=values.Parsed("history", _parse_history),
        help="With --from nats://, start this far back.  [default: 1m]",
    )
    credentials: str | None = _file_option(
        "--nats-creds", "The broker's .creds or nkey file ($NATS_CREDS)."
    )
    ca: str | None = _file_option(
        "--nats-ca", "The authority that signed the broker's certificate ($NATS_CA)."
    )
    certificate: str | None = _file_option(
        "--nats-cert", "The TLS certificate to show to the broker ($NATS_CERT)."
    )
    key: str | None = _file_option("--nats-key", "That certificate's key ($NATS_KEY).")

    def configure(self, plan: Plan) -> None:
        subscribes = is_broker_url(plan.played_from)
        login = values.given(
            credentials=self.credentials, ca=self.ca, certificate=self.certificate, key=self.key
        )
        if self.history_s is not None and not subscribes:
            raise click.UsageError("--history goes with --from nats://HOST")
        if self.publish is None and self.spool_bytes is not None:
            raise click.UsageError("--spool goes with --publish")
        if self.publish is None and not subscribes and any(login.values()):
            raise click.UsageError("the --nats options go with --publish or --from nats://HOST")
        try:
            if plan.played_from and subscribes:
                plan.sources.append(self._source(plan.played_from, login))
            if self.publish is not None:
                spool = values.given(spool_bytes=self.spool_bytes)
                plan.sinks.append(sinks.Nats(self.publish, **login, **spool))
        except ValueError as error:
            raise click.UsageError(str(error)) from None

    def _source(self, url: str, login: dict[str, Any]) -> "sources.Nats":
        from tracer.fleet.broker import Broker

        if self.publish and str(Broker(self.publish, **login)) == str(Broker(url, **login)):
            raise ValueError("--from and --publish name one stream, which would never end")
        if self.history_s is None:
            return sources.Nats(url, history=_DEFAULT_HISTORY_S, **login)
        return sources.Nats(url, history=self.history_s, **login)
