"""Ctrl-C ends a command that is busy outside Python, and leaves nothing half written."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from jaxattn.fitting.optimise import lanes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it sends signals")

# Like XLA, this hash holds its thread and hears no signal. It would take hours.
PREAMBLE = """
import hashlib, os, pathlib, signal, sys, threading, time
from jaxattn.cli import main
from jaxattn.tables import staging

def say_busy():
    print("busy", flush=True)

def busy(*_, **__):
    threading.Timer(0.1, say_busy).start()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 64_000)

signal.signal(signal.SIGINT, signal.default_int_handler)
"""
COMMANDS = {
    "in the main thread": "busy()",
    "in another thread": "(thread := threading.Thread(target=busy)).start(); thread.join()",
    "while another writes": (
        "slowly = lambda file: (threading.Timer(0.1, say_busy).start(), time.sleep(1.5)); "
        "files = pathlib.Path(), {'a': slowly, 'b': lambda file: file.write(b'whole')}; "
        "threading.Thread(target=staging.change, args=files).start(); time.sleep(999)"
    ),
}


def interrupted(folder, code, *arguments):
    """Press Ctrl-C twice once the command is busy, and return what it says."""
    with subprocess.Popen(
        [sys.executable, "-W", "error", "-c", f"{PREAMBLE}{code}\nmain.main()", *arguments],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "busy\n"
            process.send_signal(signal.SIGINT)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
        return process.stderr.read()


@pytest.mark.parametrize("case", COMMANDS)
def test_a_busy_command_stops_and_says_so(tmp_path, case):
    code = f"@main.app.command()\ndef work(): {COMMANDS[case]}"
    assert interrupted(tmp_path, code, "work") == "Stopped by Ctrl-C.\n"
    written = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert written == ({"a": b"", "b": b"whole"} if "writes" in case else {})


def test_a_sweep_that_had_not_begun_keeps_the_old_table(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/sweep-1", tmp_path / "results/sweep")
    (tmp_path / "results/sweep.csv").write_text("old")
    (tmp_path / "s.toml").write_text('kind = "boundary"\ndifference = 1\n[grid]\ncost = [0.1]\n')
    code = "from jaxattn import sweeping; sweeping.sweep = busy"
    said = interrupted(tmp_path, code, "sweep", "s.toml", "--overwrite", "--no-cache")
    assert said == "Stopped by Ctrl-C. Run the same command to resume.\n"
    assert sorted(path.name for path in (tmp_path / "results").iterdir()) == ["sweep", "sweep.csv"]
    assert (tmp_path / "results/sweep.csv").read_text() == "old"


def test_in_python_an_interrupted_fit_does_not_wait_for_the_compiler():
    begun, released = threading.Event(), threading.Event()

    def fit():
        with lanes.workers() as workers:
            compiling = workers.compilers.submit(lambda: (begun.set(), released.wait(60)))
            begun.wait()
            raise KeyboardInterrupt(compiling)

    with pytest.raises(KeyboardInterrupt) as stopped:
        fit()
    assert stopped.value.args[0].running()
    released.set()
