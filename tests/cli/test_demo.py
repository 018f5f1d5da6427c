import gzip
import os
import pty
import random
import signal
import subprocess
import sys

import pytest
from support import PATIENCE, python


def demo(*arguments, **options):
    return python("-m", "pytbbobs", "demo", *arguments, **options)


def test_the_standard_library_by_default():
    result = demo()
    assert "round trip OK" in result.stdout and "on one thread" in result.stdout
    rows = [line.split() for line in result.stdout.splitlines() if line[:6] in ("caller", "worker")]
    assert rows and all(entries == exits != "0" for *_, entries, exits in rows)


@pytest.mark.parametrize("size", [0, 1, 256 * 1024, 3_000_001])
def test_gzip_accepts_the_output(tmp_path, size):
    source, out = tmp_path / "é input", tmp_path / "out.gz"
    source.write_bytes(random.Random(0).randbytes(size))
    assert demo(source, "-o", out).returncode == 0
    subprocess.run(["gzip", "-t", out], check=True)
    assert gzip.decompress(out.read_bytes()) == source.read_bytes()


def test_it_reads_a_pipe():
    assert "5 bytes" in demo("/dev/stdin", input="hello").stdout


@pytest.mark.parametrize(
    ("source", "out", "cause"),
    [
        ("missing", "kept", "missing: No such file"),
        (".", "kept", "Is a directory"),
        ("/proc/self/mem", "kept", "Input/output error"),
        ("kept", "nowhere/out", "nowhere/out: No such file"),
        ("kept", "kept", "both the input and the output"),
    ],
)
def test_a_bad_path_gives_one_line_and_changes_nothing(tmp_path, source, out, cause):
    (tmp_path / "kept").write_text("before")
    result = demo(source, "-o", out, cwd=tmp_path)
    assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "before")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_long_run_shows_progress_and_leaves_nothing_when_interrupted(tmp_path, number):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "pytbbobs", "demo", "/dev/zero", "-o", tmp_path / "out"]
    with subprocess.Popen(command, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while b"a second" not in shown:
            shown += os.read(screen, 1000)
        process.send_signal(number)
        assert process.wait(PATIENCE) == 130
    os.close(screen)
    assert list(tmp_path.iterdir()) == []
