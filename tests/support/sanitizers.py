"""Building and running a C program under gcc's sanitizers."""

import subprocess

from support import need, need_program


def run(source, sanitizers, folder, *flags, input=b""):
    """Return the program's output. It must exit with 0, and no sanitizer may complain."""
    gcc = [need_program("gcc"), "-g", "-O1", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]
    gcc += ["-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", *flags]
    probe = [*gcc, "-xc", "-", "-o", folder / "probe"]
    built = subprocess.run(probe, input=b"int main(void) {}", capture_output=True)
    need(built.returncode == 0, f"gcc has no {sanitizers} sanitizer")
    subprocess.run([*gcc, source, "-o", folder / "run"], check=True)
    # gcc 12's sanitizers cannot cope with the address randomisation of newer kernels.
    command = [need_program("setarch"), "-R", folder / "run"]
    done = subprocess.run(command, input=input, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode()
