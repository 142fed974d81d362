"""Frames of many machines through NATS JetStream: what `sinks.Nats` and `sources.Nats` share."""

from tracer.errors import missing_extra


def require_extra() -> None:
    """Call this before importing `connection`, the only module that needs nats-py to load."""
    try:
        import nats  # noqa: F401
        import nkeys  # type: ignore[import-untyped,unused-ignore]  # noqa: F401
    except ImportError:
        raise missing_extra("working with a NATS broker", "nats") from None
