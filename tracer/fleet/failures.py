"""What went wrong with a broker, and what to do about it, from nats-py's exceptions."""

import os
import ssl

import nats.errors
import nats.js.errors

from tracer.errors import UnavailableError
from tracer.fleet.broker import Broker

# All that nats-py raises, also for a reply that makes no sense.
FAILURES = (OSError, nats.errors.Error, ValueError, KeyError, TypeError)

_MAX_QUOTED = 300  # characters of the broker's own words


class BrokerError(UnavailableError):
    """The broker cannot be used just now. A failure that is `lasting` needs somebody to act."""

    def __init__(self, cause: str, *, remedy: str | None, lasting: bool = False) -> None:
        super().__init__(cause, remedy=remedy)
        self.lasting = lasting


def explain(error: BaseException, broker: Broker) -> BrokerError:
    """Turn one of FAILURES into our own error, which quotes no secret."""
    return _lasting(error, broker) or _passing(error, broker)


def _lasting(error: BaseException, broker: Broker) -> BrokerError | None:
    # These are the error strings of NATS's protocol, for which nats-py has no types.
    protocol_error = str(error).lower()
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = f"its certificate is not trusted ({error.verify_message})"
        remedy = "check --nats-ca"
    elif isinstance(error, ssl.SSLError):
        cause = f"TLS failed ({error.reason})"
        remedy = "check --nats-cert and --nats-key"
    elif isinstance(error, nats.errors.SecureConnWantedError):
        cause = "it does not offer TLS"
        remedy = "turn that on there, or use nats:// and no TLS files"
    elif "authorization" in protocol_error or "authentication" in protocol_error:
        cause = "it refused the login"
        remedy = "check the user and password, the token, or --nats-creds"
    elif "permissions violation" in protocol_error:
        cause = _quoted(str(error), broker)
        remedy = "ask for that permission"
    else:
        return None
    return BrokerError(cause, remedy=remedy, lasting=True)


def _passing(error: BaseException, broker: Broker) -> BrokerError:
    if isinstance(error, nats.js.errors.APIError) and error.description:
        return BrokerError(
            f"JetStream says: {_quoted(error.description, broker)}",
            remedy="check the stream's and the account's limits",
        )
    if isinstance(error, nats.js.errors.Error | nats.errors.NoRespondersError):
        return BrokerError(
            "JetStream does not answer",
            remedy=f"start nats-server with --jetstream, and give any stream named {broker.stream} "
            f"the subject {broker.stream}.>",
        )
    if isinstance(error, TimeoutError):
        cause = "no answer"
    elif isinstance(error, OSError) and error.errno and error.errno > 0:
        cause = os.strerror(error.errno)
    elif isinstance(error, OSError) and error.errno:  # the resolver's numbers are negative
        cause = str(error.strerror)
    elif isinstance(error, nats.errors.UnexpectedEOF | nats.errors.ConnectionClosedError):
        cause = "the connection closed"
    else:
        cause = _quoted(str(error), broker) or type(error).__name__
    return BrokerError(cause, remedy="check that nats-server runs there")


def _quoted(text: str, broker: Broker) -> str:
    return broker.scrub(text.removeprefix("nats: ").strip("'"))[:_MAX_QUOTED]
