"""Running the command as another user."""

import os
import pwd

import pytest

import tracer
from support import cli, need_root
from tracer.host import users

NOBODY = pwd.getpwnam("nobody")
LOOK_AROUND = "grep -E '^(Uid|Gid|Groups|Cap(Prm|Eff|Amb)):' /proc/$$/status"


@pytest.mark.parametrize("user", ["nobody", NOBODY.pw_uid])
def test_the_command_has_that_users_ids_and_variables(user, capfd, monkeypatch):
    need_root()
    monkeypatch.setattr(os, "getgrouplist", lambda name, gid: [gid, 44, 109])
    inherited = {"PATH": os.defpath, "HOME": "/root", "USER": "root", "HSA_XNACK": "1"}
    inherited |= {"SUDO_USER": "ann", "XDG_CACHE_HOME": "/root/.cache", "XDG_DATA_HOME": "/data"}
    command = ["sh", "-c", f"{LOOK_AROUND}; tr '\\0' '\\n' </proc/$$/environ"]
    sources = [tracer.sources.Host()]
    with tracer.sync.open_trace(sources=sources, command=command, env=inherited, user=user):
        pass
    lines = capfd.readouterr().out.splitlines()
    assert [line.split()[1:] for line in lines[:6]] == [
        [str(NOBODY.pw_uid)] * 4,
        [str(NOBODY.pw_gid)] * 4,
        ["44", "109", str(NOBODY.pw_gid)],
        *[["0" * 16]] * 3,
    ]
    assert dict(line.split("=", 1) for line in lines[6:]) == {
        "PATH": os.defpath,
        "HOME": NOBODY.pw_dir,
        "USER": "nobody",
        "LOGNAME": "nobody",
        "SHELL": NOBODY.pw_shell,
        "HSA_XNACK": "1",
        "XDG_DATA_HOME": "/data",
    }


def test_the_user_owns_the_recording_and_the_drivers_events_are_in_it(driver, open_folder):
    need_root()
    path = open_folder / "trace.msgpack"
    done = cli("record", "-q", "-o", path, "--user", "nobody", "--", "id", "-un", env=driver.env)
    assert (done.stdout, path.stat().st_uid) == ("nobody\n", NOBODY.pw_uid)
    with tracer.read(path) as recording:
        assert "queue_evict" in recording.header.settings["kfd"]["kinds"]


def test_a_program_that_only_root_may_run_is_refused(tmp_path):
    need_root()
    program = tmp_path / "app"
    program.write_text("#!/bin/sh\n")
    program.chmod(0o700)
    with (
        pytest.raises(tracer.CommandError, match="Permission denied"),
        tracer.sync.open_trace(command=[program], user="nobody"),
    ):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    "user", ["nonesuch", "", " nobody", "a\0", "-1", 2**32 - 2, "9" * 30, "\udcff"]
)
def test_an_unknown_user_is_one_clear_error(user):
    with pytest.raises(tracer.UnavailableError, match="there is no user") as raised:
        users.user_to_become(user)
    assert "getent passwd" in raised.value.remedy


def test_only_root_may_be_another_and_anybody_may_be_themselves(monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: NOBODY.pw_uid)
    monkeypatch.setattr(os, "geteuid", lambda: NOBODY.pw_uid)
    assert users.user_to_become("nobody") is None
    with pytest.raises(tracer.UnavailableError, match="only root can run a command as root"):
        users.user_to_become("root")


def test_a_user_needs_a_command():
    with pytest.raises(ValueError, match="give a command"), tracer.sync.open_trace(user="nobody"):
        pytest.fail("the block ran")
