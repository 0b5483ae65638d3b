import gc
import os
from pathlib import Path

# Several test processes share the cores, and threads of BLAS that spin would starve them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most of the time goes in compiling, so workers, commands and notebooks share what they compile.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "compiled")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# With XLA_FLAGS set, even if it is empty, the tests compile as users do.
if os.environ.get("XLA_FLAGS") is None:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

import jax
import numpy as np
import pandas as pd
import pytest

from jaxattn import ddm

# These halve the time to compile.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
    + (" --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""),
)
# Tracing makes millions of small objects, and sweeping them often is slow.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory():
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _optimised_if_it_computes_much(request, monkeypatch):
    before = jax.config.values["jax_disable_most_optimizations"]
    if request.node.get_closest_marker("computes_much"):
        monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
        jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("JAXATTN_DATA")
    if not folder:
        pytest.skip("JAXATTN_DATA is unset; it names the folder of other people's data files")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def study():
    """Three simulated subjects, with times to the millisecond. Tests must not alter it."""
    value = np.tile([-1.5, -0.5, 0.5, 1.5], 30)
    with jax.enable_x64(True):
        model = ddm.DDM(0.6 * value, ddm.Constant(1.1), non_decision=0.3)
        rt, choice = model.sample(jax.random.key(1), (3, value.size))
    columns = {
        "subject": np.repeat([1, 2, 3], value.size),
        "value": np.tile(value, 3),
        "rt": np.round(np.ravel(rt), 3),
        "choice": np.ravel(choice),
    }
    return pd.DataFrame(columns)
