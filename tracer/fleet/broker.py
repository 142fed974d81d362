"""Where a broker is and how to log in to it. Only this module ever looks at a secret."""

import base64
import os
import re
import ssl
import urllib.parse
from typing import Any, NamedTuple

from tracer.errors import UnavailableError, from_os_error
from tracer.fleet import is_broker_url

DEFAULT_PORT = 4222
DEFAULT_STREAM = "kfd-tracer"
MAX_CREDENTIALS_BYTES = 64 * 1024

PathName = str | os.PathLike[str]

_FORM = "write nats://HOST[:PORT][/STREAM], or tls:// to insist on TLS"
_SERVER = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?))"
    r"(?::(?P<port>[0-9]{1,5}))?",
    re.ASCII,
)
_SEED = re.compile(r"\bSU[A-Z2-7]{56}\b")
_JWT = re.compile(r"\beyJ[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)


class Server(NamedTuple):
    """One of a broker's servers."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _server(text: str) -> Server:
    found = _SERVER.fullmatch(text)
    if not found or not 0 < int(found["port"] or DEFAULT_PORT) < 65536:
        raise ValueError(f"the broker's URL has no valid host and port: {_FORM}")
    return Server(found["ipv6"] or found["name"], int(found["port"] or DEFAULT_PORT))


def _variable(name: str) -> str | None:
    return os.environ.get(name) or None


def _login(text: str) -> dict[str, str]:
    """Return nats-py's keywords for the part of a URL before its @, or for the environment's."""
    user, colon, password = map(urllib.parse.unquote, text.partition(":"))
    if not text:
        user = _variable("NATS_USER") or ""
    if not colon:
        password = _variable("NATS_PASSWORD") or ""
    if user and password:
        return {"user": user, "password": password}
    token = user or _variable("NATS_TOKEN")
    return {"token": token} if token else {}


class Broker:
    """`nats://[USER:PASSWORD@|TOKEN@]HOST[:PORT][,HOST[:PORT]]...[/STREAM]`, and its files.

    What is not given comes from the environment, under the names that the `nats` program uses.
    As text it is the URL without its secrets, and no error quotes the URL that was given.
    """

    def __init__(
        self,
        url: str,
        *,
        credentials: PathName | None = None,
        ca: PathName | None = None,
        certificate: PathName | None = None,
        key: PathName | None = None,
    ) -> None:
        if not is_broker_url(url):
            raise ValueError(f"the broker's URL does not start with nats:// or tls://: {_FORM}")
        scheme, _, rest = url.strip().partition("://")
        self._scheme = scheme.lower()
        # Not urlsplit, which would take the part of a password before a slash for the port.
        login, _, place = rest.rpartition("@")
        if "://" in login:
            raise ValueError("give the login once: nats://USER:PASSWORD@HOST,HOST")
        hosts, _, stream = place.replace(f",{scheme}://", ",").partition("/")
        self.servers = [_server(host) for host in hosts.split(",")]
        self.stream = stream.removesuffix("/") or DEFAULT_STREAM
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.stream):
            raise ValueError(f"a stream's name has up to 64 letters, digits, - and _: {_FORM}")
        self._login = _login(login)
        self._credentials = credentials or _variable("NATS_CREDS") or _variable("NATS_NKEY")
        self._ca = ca or _variable("NATS_CA")
        self._certificate = certificate or _variable("NATS_CERT")
        self._key = key or _variable("NATS_KEY")
        if self._key and not self._certificate:
            raise ValueError("a TLS key needs its certificate: give --nats-cert or set NATS_CERT")

    def __str__(self) -> str:
        stream = "" if self.stream == DEFAULT_STREAM else f"/{self.stream}"
        return f"{self._scheme}://{','.join(map(str, self.servers))}{stream}"

    def scrub(self, text: str) -> str:
        """Return somebody else's words without our password or token."""
        secret = self._login.get("password") or self._login.get("token")
        return text.replace(secret, "***") if secret else text

    def options(self) -> dict[str, Any]:
        """Return the keywords for nats-py's `connect`, reading the files anew each time."""
        options: dict[str, Any] = dict(self._login)
        if self._credentials:
            options |= _credentials(self._credentials)
        if self._scheme == "tls" or self._ca or self._certificate:
            options["tls"] = self._tls()
        return options

    def _tls(self) -> ssl.SSLContext:
        for path in filter(None, [self._ca, self._certificate, self._key]):
            _read(path)
        try:
            context = ssl.create_default_context(cafile=self._ca)
        except OSError:
            raise UnavailableError(
                f"{self._ca} holds no certificate", remedy="give the authority's, in PEM form"
            ) from None
        if self._certificate:
            try:
                # With a password, even an empty one, OpenSSL does not prompt on the terminal.
                context.load_cert_chain(self._certificate, self._key, password="")
            except OSError:
                raise UnavailableError(
                    f"cannot use {self._certificate} with the key in {self._key or 'it'}",
                    remedy="give a certificate and its own key, in PEM form and without a "
                    "passphrase",
                ) from None
        return context


def _read(path: PathName) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_CREDENTIALS_BYTES)
    except OSError as error:
        name = os.fspath(path)
        if _SEED.search(name) or "-----BEGIN" in name:
            raise UnavailableError(
                "NATS was given a key itself", remedy="give the path of a key's file, not the key"
            ) from None
        raise from_os_error(UnavailableError, f"cannot read {name}", error) from None


def _credentials(path: PathName) -> dict[str, Any]:
    # nats-py's own reader of these files never returns from one that lacks a JWT.
    import nkeys  # type: ignore[import-untyped,unused-ignore]

    text = _read(path).replace(b"\0", b"").decode("latin-1")  # which makes ASCII of UTF-16 too
    seed, jwt = _SEED.search(text), _JWT.search(text)
    if not seed:
        raise UnavailableError(
            f"{path} holds no NATS user's seed",
            remedy="give a .creds file from nsc, or an nkey's seed",
        )
    if not jwt:
        return {"nkeys_seed_str": seed[0]}
    keys = nkeys.from_seed(bytearray(seed[0].encode()))
    return {
        "nkeys_seed_str": seed[0],
        "user_jwt_cb": jwt[0].encode,
        "signature_cb": lambda nonce: base64.b64encode(keys.sign(nonce.encode())),
    }
