"""Many machines: --publish, and --from with a broker's URL."""

import math
from typing import Any

import click

from tracer.cli.plan import Plan
from tracer.cli.values import SIZE
from tracer.text import parse_duration

_FILES = {
    "credentials": ("--nats-creds", "The broker's .creds or nkey file ($NATS_CREDS)."),
    "ca": ("--nats-ca", "The authority that signed the broker's certificate ($NATS_CA)."),
    "certificate": ("--nats-cert", "Our TLS certificate ($NATS_CERT)."),
    "key": ("--nats-key", "That certificate's key ($NATS_KEY)."),
}


def _history(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else math.inf if text == "all" else parse_duration(text) / 1e9
    except ValueError as error:
        raise click.BadParameter(f"{error}, or all") from None


OPTIONS: list[Any] = [
    click.option(
        "--publish",
        metavar="URL",
        help="Send the records to NATS JetStream at nats://HOST[:PORT][/STREAM], or tls://.",
    ),
    click.option("--spool", type=SIZE, help="How much may wait for that broker.  [default: 64M]"),
    click.option(
        "--history",
        metavar="DURATION|all",
        callback=_history,
        help="With --from nats://, start this far back.  [default: 1m]",
    ),
    *(
        click.option(flag, f"nats_{name}", type=click.Path(), metavar="FILE", help=text)
        for name, (flag, text) in _FILES.items()
    ),
]


def is_broker(source: str | None) -> bool:
    """Whether --from names a broker and not a file."""
    return (source or "").strip().lower().startswith(("nats://", "tls://"))


def configure(plan: Plan, options: dict[str, Any]) -> None:
    source, publish = options.get("source"), options.get("publish")
    history, spool = options.get("history"), options.get("spool")
    files: dict[str, Any] = {name: options.get(f"nats_{name}") for name in _FILES}
    if history is not None and not is_broker(source):
        raise click.UsageError("--history goes with --from nats://HOST")
    if publish is None and spool is not None:
        raise click.UsageError("--spool goes with --publish")
    if publish is None and not is_broker(source):
        if any(files.values()):
            raise click.UsageError("the --nats options go with --publish or --from nats://HOST")
        return
    from tracer import sinks, sources
    from tracer.fleet.broker import Broker

    try:
        if source and is_broker(source):
            if publish and str(Broker(publish, **files)) == str(Broker(source, **files)):
                raise ValueError("--from and --publish name one stream, which would never end")
            seconds = 60.0 if history is None else history
            plan.sources.append(sources.Nats(source, history=seconds, **files))
        if publish is not None:
            sizes = {} if spool is None else {"spool_bytes": spool}
            plan.sinks.append(sinks.Nats(publish, **files, **sizes))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
