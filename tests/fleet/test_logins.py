"""Passwords, tokens, nkeys, JWTs and TLS against a real nats-server, with keys made here."""

import base64
import json
import os
import subprocess
import traceback

import nkeys
import pytest

import tracer
from support import need_program
from support.fleet import TIMEOUT, Collector, NatsServer, feeding, reset, until
from tracer import sinks, sources
from tracer.fleet.broker import Broker, Server

SECRET = "s3cr/et@:#?x"


async def round_trip(url, **options):
    got = Collector()
    async with tracer.open_trace(sources=[sources.Nats(url, history=0, **options)], sinks=[got]):
        async with feeding(sinks.Nats(url, linger=TIMEOUT, **options)) as feed:
            await feed.send([reset()])
        await until(got.ends)
    assert got.records() == [reset()]


async def refusal(url, **options):
    """Everything that a caller could print of the source's error."""
    with pytest.raises(tracer.UnavailableError) as caught:
        async with tracer.open_trace(sources=[sources.Nats(url, **options)]):
            pass
    return "".join(traceback.format_exception(caught.value))


def logged_in(broker, login):
    return broker.url.replace("//", f"//{login}@")


async def test_a_password_in_the_url_or_the_environment(tmp_path, monkeypatch, caplog):
    settings = f'authorization {{ user: ann, password: "{SECRET}" }}'
    with NatsServer(tmp_path, settings).start() as broker:
        await round_trip(logged_in(broker, f"ann:{SECRET}"))
        await round_trip(logged_in(broker, f"ann:{SECRET.replace('/', '%2F')}"))
        wrong = logged_in(broker, f"ann:{SECRET}y")
        said = await refusal(wrong)
        assert "refused the login" in said
        with pytest.raises(tracer.OutputError, match="gave up 1 record") as caught:
            async with feeding(sinks.Nats(wrong, linger=2 * TIMEOUT)) as feed:
                await feed.send([reset()])
        assert "refused the login" in caplog.text
        assert "s3cr" not in said + caplog.text + "".join(traceback.format_exception(caught.value))
        monkeypatch.setenv("NATS_USER", "ann")
        monkeypatch.setenv("NATS_PASSWORD", SECRET)
        await round_trip(broker.url)


async def test_a_token(tmp_path, monkeypatch):
    with NatsServer(tmp_path, "authorization { token: t0ken }").start() as broker:
        await round_trip(logged_in(broker, "t0ken"))
        assert "refused the login" in await refusal(broker.url)
        monkeypatch.setenv("NATS_TOKEN", "t0ken")
        await round_trip(broker.url)


async def test_the_permissions_in_the_docs_are_enough_and_less_is_explained(tmp_path):
    api = "$JS.API"
    reading = [f"{api}.STREAM.INFO.kfd-tracer", f"{api}.CONSUMER.CREATE.kfd-tracer"]
    reading.append(f"{api}.CONSUMER.MSG.NEXT.kfd-tracer.*")
    allowed = {"admin": [">"], "node": ["kfd-tracer.>"], "reader": reading}
    users = [
        {"user": user, "password": "pw", "permissions": {"publish": may, "subscribe": "_INBOX.>"}}
        for user, may in allowed.items()
    ]
    got = Collector()
    with NatsServer(tmp_path, f"authorization {{ users: {json.dumps(users)} }}").start() as broker:
        await round_trip(logged_in(broker, "admin:pw"))
        async with feeding(sinks.Nats(logged_in(broker, "node:pw"), linger=TIMEOUT)) as feed:
            await feed.send([reset()])
        source = sources.Nats(logged_in(broker, "reader:pw"))
        async with tracer.open_trace(sources=[source], sinks=[got]):
            await until(lambda: len(got.records()) == 2)
        assert "ask for that permission" in await refusal(logged_in(broker, "node:pw"))


def new_key(prefix):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))


def jwt(subject, issuer, **claims):
    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    keys = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    pieces = {"typ": "JWT", "alg": "ed25519-nkey"}, keys | {"nats": claims | {"version": 2}}
    signed = b".".join(part(json.dumps(piece).encode()) for piece in pieces)
    return (signed + b"." + part(issuer.sign(signed))).decode()


async def test_an_nkey(tmp_path):
    user, path = new_key(nkeys.PREFIX_BYTE_USER), tmp_path / "user.nk"
    settings = f"authorization {{ users: [{{ nkey: {user.public_key.decode()} }}] }}"
    with NatsServer(tmp_path, settings).start() as broker:
        path.write_bytes(user.seed + b"\n")
        await round_trip(broker.url, credentials=path)
        path.write_bytes(new_key(nkeys.PREFIX_BYTE_USER).seed)
        assert "refused the login" in await refusal(broker.url, credentials=path)
        said = await refusal(broker.url, credentials=user.seed.decode())
        assert "the path of a key's file" in said
        assert user.seed.decode() not in said


async def test_a_creds_file_however_it_was_saved(tmp_path, monkeypatch):
    operator, user = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key(nkeys.PREFIX_BYTE_USER)
    account, system = new_key(nkeys.PREFIX_BYTE_ACCOUNT), new_key(nkeys.PREFIX_BYTE_ACCOUNT)
    plenty = dict.fromkeys(["subs", "data", "payload"], -1)
    storage = dict.fromkeys(["mem_storage", "disk_storage", "streams", "consumer"], -1)
    accounts = {
        key.public_key.decode(): jwt(key, operator, type="account", limits=plenty | limits)
        for key, limits in [(account, {"conn": -1} | storage), (system, {})]
    }
    settings = (
        f"operator: {jwt(operator, operator, type='operator')}\nresolver: MEMORY\n"
        f"system_account: {system.public_key.decode()}\nresolver_preload: {json.dumps(accounts)}"
    )
    text = (
        f"-----BEGIN NATS USER JWT-----\n{jwt(user, account, type='user', **plenty)}\n"
        "------END NATS USER JWT------\n\n-----BEGIN USER NKEY SEED-----\n"
        f"{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    monkeypatch.setenv("NATS_CREDS", str(path := tmp_path / "user.creds"))
    with NatsServer(tmp_path, settings).start() as broker:
        for saved in text.encode(), text.replace("\n", " \r\n").encode("utf-16"):
            path.write_bytes(saved)
            await round_trip(broker.url)
        path.write_text("nothing of use")
        assert "holds no NATS user's seed" in await refusal(broker.url)


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, extra in {
        "ca": "-addext keyUsage=keyCertSign",
        "stranger": "",
        "server": f"{signed} -addext subjectAltName=IP:127.0.0.1",
        "client": signed,
    }.items():
        words = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
            f"-subj /CN={name} -keyout {name}.key -out {name}.pem {extra}"
        )
        command = [need_program("openssl"), *words.split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder


def tls_server(folder, pems, *, verify):
    files = {"cert_file": "server.pem", "key_file": "server.key", "ca_file": "ca.pem"}
    settings = {name: str(pems / file) for name, file in files.items()}
    return NatsServer(folder, f"tls: {json.dumps(settings | {'verify': verify, 'timeout': 30})}")


async def test_tls_checks_the_brokers_certificate_and_name(tmp_path, pems):
    with tls_server(tmp_path, pems, verify=False).start() as broker:
        url, ca = broker.url.replace("nats:", "tls:"), pems / "ca.pem"
        await round_trip(url, ca=ca)
        assert "not trusted" in await refusal(broker.url)
        assert "not trusted" in await refusal(url, ca=pems / "stranger.pem")
        assert "not trusted" in await refusal(url.replace("127.0.0.1", "localhost"), ca=ca)
        assert "holds no certificate" in await refusal(url, ca=pems / "ca.key")
        assert "check the path" in await refusal(url, ca=pems / "absent")


async def test_tls_with_our_own_certificate(tmp_path, pems):
    with tls_server(tmp_path, pems, verify=True).start() as broker:
        files = {"ca": pems / "ca.pem", "certificate": pems / "client.pem"}
        await round_trip(broker.url, **files, key=pems / "client.key")
        assert "--nats-cert" in await refusal(broker.url, ca=files["ca"])
        assert "its own key" in await refusal(broker.url, **files, key=pems / "stranger.key")


async def test_tls_never_falls_back_to_plain_text(broker):
    assert "does not offer TLS" in await refusal(broker.url.replace("nats:", "tls:"))


@pytest.mark.parametrize(
    ("url", "servers", "text"),
    [
        ("nats://a", [("a", 4222)], "nats://a:4222"),
        (" TLS://u:p@[::1]:1/s/\n", [("::1", 1)], "tls://[::1]:1/s"),
        ("nats://t@a:1,nats://b.c", [("a", 1), ("b.c", 4222)], "nats://a:1,b.c:4222"),
    ],
)
def test_urls(url, servers, text):
    broker = Broker(url)
    assert (broker.servers, str(broker)) == ([Server(*server) for server in servers], text)


@pytest.mark.parametrize(
    "url",
    [
        *("u:s3cr@a", "http://u:s3cr@a", "nats://u:s3cr", "nats://u:s3cr@", "nats://u:s3cr@a:0"),
        *("nats://a/s3cr.>", "nats://a?token=s3cr", "nats://u:s3cr@a,nats://u:s3cr@b"),
    ],
)
def test_a_wrong_url_is_explained_and_not_quoted(url):
    with pytest.raises(ValueError, match="nats://") as caught:
        Broker(url)
    assert "s3cr" not in str(caught.value)
