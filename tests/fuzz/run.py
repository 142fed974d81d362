"""Runs each fuzzer here in turn: run.py [SECONDS] [NAME...]

A fuzz_*.py has `check(data)` and `seeds()`, and runs under atheris. A fuzz_*.c is built with
clang's libFuzzer and sanitizers. What they find is left in the current folder.
"""

import importlib
import itertools
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))


def plant(corpus, seeds):
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)


def c_seeds():
    """The driver's own lines, and a few small frames of a flight recorder."""
    from support import history
    from tracer.recording.encoder import Encoder

    encoder = Encoder()
    seconds = itertools.islice(history.batches("node1", 1, each_second=True), 8)
    frames = b"".join(frame for batch in seconds for frame in encoder.encode(batch))
    return [*(raw.read_bytes() for raw in HERE.parent.glob("rigs/kfd-vm/captures/*.raw")), frames]


def fuzz_python(name, corpus, *options):
    import atheris

    with atheris.instrument_imports(include=["tracer"]):
        fuzzer = importlib.import_module(name)
    plant(Path(corpus), fuzzer.seeds())
    atheris.Setup([name, corpus, *options], fuzzer.check)
    atheris.Fuzz()


def main(seconds="60", *names):
    from support import sanitizers

    failed = []
    for path in sorted(HERE.glob("fuzz_*")):
        if names and path.stem.removeprefix("fuzz_") not in names:
            continue
        corpus = Path(f"corpus-{path.stem}")
        command = [sys.executable, __file__, "--python", path.stem]
        if path.suffix == ".c":
            flags = ["-g", "-O1", "-D_GNU_SOURCE", "-fsanitize=fuzzer,address,undefined"]
            subprocess.run(
                ["clang", *flags, "-fno-sanitize-recover=all", path, "-o", path.stem], check=True
            )
            plant(corpus, c_seeds())
            command = [*sanitizers.fixed_addresses(), f"./{path.stem}"]
        options = [f"-max_total_time={seconds}", "-timeout=30", f"-artifact_prefix={path.stem}-"]
        done = subprocess.run(
            [*command, corpus, *options], capture_output=True, text=True, errors="replace"
        )
        failed += [path.name] * bool(done.returncode)
        lines = (done.stdout + done.stderr).splitlines()
        print(f"{path.name}:", *lines[-60 if done.returncode else -1 :], sep="\n  ", flush=True)
    return f"findings in {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(fuzz_python(*sys.argv[2:]) if sys.argv[1:2] == ["--python"] else main(*sys.argv[1:]))
