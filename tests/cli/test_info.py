"""`jaxattn info`, and what `jaxattn --help` imports."""

import os
import re
import subprocess
import sys

import jax
import pytest

import jaxattn


def run(*arguments, **environment):
    command = [sys.executable, "-W", "error", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_info_shows_the_devices_and_precision_in_use():
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3", "JAX_ENABLE_X64": "0"}
    done = run("-m", "jaxattn", "info", "--no-cache", **environment)
    assert (done.returncode, done.stderr) == (0, "")
    facts = dict(re.split(r"  +", line, maxsplit=1) for line in done.stdout.splitlines())
    assert (facts["jaxattn"], facts["Devices"]) == (jaxattn.__version__, "3 x cpu")
    assert facts["JAX"].startswith(f"jax {jax.__version__},")
    assert "otherwise float32" in facts["Precision"]
    assert facts["Compiled code"] == "not kept"


def test_a_device_that_cannot_start_is_explained():
    done = run("-m", "jaxattn", "info", "--no-cache", JAX_PLATFORMS="absent")
    assert done.returncode == 2
    assert done.stderr.startswith("Error: JAX cannot start a device")


@pytest.mark.parametrize("arguments", [["--help"], ["sweep", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    done = run("-X", "importtime", "-m", "jaxattn", *arguments)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported) == (0, True)
    assert not imported & {"jax", "jaxlib", "numpy", "pandas", "matplotlib", "distributed"}
