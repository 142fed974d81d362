"""Building and running a C program under gcc's sanitizers."""

import platform
import subprocess

from support import need, need_program


def fixed_addresses():
    """Return the words to put before a sanitized program, or none where a container forbids them.

    Older sanitizers cannot cope with how much newer kernels randomise addresses.
    """
    words = [need_program("setarch"), platform.machine(), "-R"]
    is_allowed = subprocess.run([*words, "true"], capture_output=True).returncode == 0
    return words if is_allowed else []


def run(source, sanitizers, folder, *flags, input=b""):
    """Return the program's output. It must exit with 0, and no sanitizer may complain."""
    gcc = [need_program("gcc"), "-g", "-O1", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]
    gcc += ["-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", *flags]
    probe = [*gcc, "-xc", "-", "-o", folder / "probe"]
    built = subprocess.run(probe, input=b"int main(void) {}", capture_output=True)
    need(built.returncode == 0, f"gcc has no {sanitizers} sanitizer")
    subprocess.run([*gcc, source, "-o", folder / "run"], check=True)
    command = [*fixed_addresses(), folder / "run"]
    done = subprocess.run(command, input=input, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode()
