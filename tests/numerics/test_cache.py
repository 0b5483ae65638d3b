"""The cache of compiled code mends itself, and is bounded."""

import os
import subprocess
import sys
import zlib

import pyarrow as pa
import pytest

from jaxattn._numerics import cache

COMPILE = """
import jax
from jaxattn.cli.common import configure_jax
from jaxattn._numerics.compiling import compile_kernel

configure_jax(False)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
kernel = compile_kernel("square", lambda: (lambda x: x * x, [jax.ShapeDtypeStruct((), float)]))
assert kernel(3.0) == jax.jit(lambda x: 3 * x)(3.0)
"""


def entry(number):
    return f"jit_f-{number:064x}-cache"


def trace(number):
    return f"jaxattn-{number:064x}.kernel"


def test_cut_files_are_replaced_in_silence(tmp_path):
    def misses():
        done = subprocess.run(
            [sys.executable, "-W", "error", "-c", COMPILE],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.count("cache_misses")

    assert misses() > 0
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    cut = {file: file.stat().st_size for file in tmp_path.iterdir()}
    assert misses() > 0
    used_again = [file for file in cut if not file.name.startswith("jit_kernel")]
    assert all(file.stat().st_size > cut[file] for file in used_again)
    assert misses() == 0


def test_a_lost_kernel_is_not_rebuilt_from_jax_s_cache(tmp_path):
    """One that was would be saved without its code."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    for is_lost in (True, False, False):
        subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
        (kernel,) = tmp_path.glob("*.kernel")
        if is_lost:
            kernel.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is redirected only on Linux")
@pytest.mark.slow
def test_a_second_fit_from_python_compiles_nothing(study, tmp_path):
    study.to_csv(tmp_path / "trials.csv", index=False)
    program = """
import jax, jaxattn
before = dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: print(event))
fits = jaxattn.fit("trials.csv", boundary="constant", non_decision_range=0)
assert dict(jax.config.values) == before
print(fits.table["log_likelihood"].item())
"""
    inherited = {n: v for n, v in os.environ.items() if n != "JAX_COMPILATION_CACHE_DIR"}

    def fit(**settings):
        environment = inherited | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | settings
        command = [sys.executable, "-W", "error", "-c", program]
        said = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
        return "backend_compile" in said, float(said.split()[-1])

    compiles, value = fit(JAXATTN_NO_CACHE="1")
    assert compiles
    assert not (tmp_path / "cache/jaxattn").exists()
    assert fit() == (True, value)
    assert fit() == (False, value)
    assert fit(XLA_FLAGS="--xla_cpu_enable_fast_min_max=false")[0]


@pytest.mark.parametrize("pack", [zlib.compress, lambda x: pa.compress(x, "zstd", asbytes=True)])
def test_only_damaged_entries_go(tmp_path, pack):
    whole = pack(bytes(range(256)) * 99)
    kept = {entry(0): whole, "my-cache": b"not an entry"}
    for _ in range(2):
        damaged = {entry(1): whole[:-1], entry(2): whole[:9], entry(3): b"", entry(4): b"junk"}
        for name, content in (kept | damaged).items():
            (tmp_path / name).write_bytes(content)
        cache.drop_damaged(tmp_path)
        assert {path.name for path in tmp_path.glob("[!.]*")} == set(kept)


@pytest.mark.parametrize(
    ("is_ours", "left"),
    [(True, {entry(0), trace(4)}), (False, {entry(0), entry(2), trace(3), trace(4)})],
)
def test_what_was_used_longest_ago_goes_first(tmp_path, monkeypatch, is_ours, left):
    monkeypatch.setattr(cache, "MOST_BYTES", 250)
    for written, name in enumerate([entry(0), trace(1), entry(2), trace(3), trace(4)]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (99 if name == entry(0) else written, written))
    # On a GPU, XLA keeps a folder of its own there.
    (tmp_path / "autotune").mkdir()
    os.utime(tmp_path / "autotune", (0, 0))
    cache.shrink(tmp_path, is_ours)
    assert {path.name for path in tmp_path.iterdir()} == left | {"autotune"}
