"""Sending the traces of many machines through a NATS JetStream broker, and reading them back.

This is what `sinks.Nats` and `sources.Nats` share. Importing it loads neither nats-py nor ssl.
"""

from tracer.errors import missing_extra

SCHEMES = ("nats", "tls")


def is_broker_url(text: str | None) -> bool:
    """Return whether an input or output is named as a broker (nats:// or tls://), not as a file.

    Only the scheme is looked at. `fleet.broker.Broker` checks the rest.
    """
    scheme, separator, _ = (text or "").strip().partition("://")
    return bool(separator) and scheme.lower() in SCHEMES


def require_extra() -> None:
    """Raise UnavailableError unless nats-py is installed. Call it before importing `connection`."""
    try:
        import nats  # noqa: F401
        import nkeys  # type: ignore[import-untyped,unused-ignore]  # noqa: F401
    except ImportError:
        raise missing_extra("working with a NATS broker", "nats") from None
