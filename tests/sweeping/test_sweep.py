"""`jaxattn.sweep`: designs, results, statuses and chunks."""

import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from comparisons import assert_allclose, assert_array_equal, assert_frame_equal
from scipy import stats

import jaxattn
from jaxattn import attention, ddm
from jaxattn._numerics import devices
from jaxattn.sweeping import LogUniform, Normal, Uniform, kernel, running
from jaxattn.sweeping.design import SweepDesign
from jaxattn.sweeping.program import Program


def test_a_grid_is_every_combination_with_the_last_fastest():
    grid = {"a": [0.5, 1.5], "n": range(3), "flag": [True, False], "fixed": 7}
    table = jaxattn.sweep(lambda a, n, flag, fixed: jnp.where(flag, a**n, fixed), grid, chunk=5)
    rows = [
        (a, n, flag, 7, a**n if flag else 7, "ok")
        for a, n, flag in itertools.product(grid["a"], grid["n"], grid["flag"])
    ]
    assert list(table.columns) == ["a", "n", "flag", "fixed", "value", "status"]
    assert list(table.itertuples(index=False, name=None)) == rows


def test_the_columns_of_any_span_are_those_that_the_function_gets():
    rng = np.random.default_rng(0)
    for _ in range(200):
        grid = {name: rng.normal(size=rng.integers(1, 6)) for name in "abc"}
        design = SweepDesign(grid, None, draws := int(rng.integers(1, 4)), 0)
        every = np.array(list(itertools.product(*grid.values(), range(draws))))
        start, stop = np.sort(rng.choice(design.count + 1, 2, replace=False)).tolist()
        assert_array_equal(np.transpose(design.shown(start, stop)), every[start:stop])


def test_labels_arrays_and_modules_are_values_too():
    grid = {
        "boundary": {"low": ddm.Linear(1.0, 0.1), "high": ddm.Linear(2.0, 0.5)},
        "weights": [[1, 2], [3.5, 4]],
    }
    table = jaxattn.sweep(lambda boundary, weights: boundary(1.0) * weights.sum(), grid)
    assert list(table["boundary"]) == ["low", "low", "high", "high"]
    assert list(table["weights"]) == [0, 1, 0, 1]
    assert_allclose(table["value"], [0.9 * 3, 0.9 * 7.5, 1.5 * 3, 1.5 * 7.5], rtol=1e-15)


def test_the_rows_of_a_table_are_points():
    points = pd.DataFrame({"a": [1.0, 2, 3], "b": [10, 20, 30]}, index=[9, 4, 7])
    table = jaxattn.sweep(lambda a, b: a + b, points, draws=2)
    assert list(table["value"]) == [11, 11, 22, 22, 33, 33]
    assert list(table["draw"]) == [0, 1] * 3


class Pair(NamedTuple):
    whole: jax.Array
    matrix: jax.Array


def test_results_keep_their_order_names_and_types():
    def function(x):
        pair = Pair(x.astype(int), x * jnp.array([[1, 2], [3, 4]]))
        return {"z": x > 1, "x": -x, "pair": pair, "none": None, "both": (x, 0.5)}

    row = jaxattn.sweep(function, {"x": [2.0]}).to_dict("records")[0]
    matrix = {f"pair.matrix_{i}_{j}": 2.0 * (2 * i + j + 1) for i in (0, 1) for j in (0, 1)}
    expected = {"x": 2.0, "z": True, "result.x": -2.0, "pair.whole": 2, **matrix}
    expected |= {"both_0": 2.0, "both_1": 0.5, "status": "ok"}
    assert repr(row) == repr(expected)


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_precision_is_the_sweeps_own(outside, dtype):
    with jax.enable_x64(outside):
        table = jaxattn.sweep(lambda x: x + 1e-12, {"x": np.ones(9)}, chunk=2, dtype=dtype)
        assert devices.has_float64() == outside
    assert table["value"].dtype == dtype
    assert_array_equal(table["value"], np.ones(9, dtype) + 1e-12)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_an_array_used_earlier_in_float32_has_all_its_digits(convert):
    weights = np.array([0.1, 0.2])

    @jax.jit
    def function(x):
        return (x * convert(weights)).sum()

    with jax.enable_x64(False):
        function(1.0)
        assert jaxattn.sweep(function, {"x": [1.0]})["value"][0] == 0.1 + 0.2


def noisy(scale, x, key, **_):
    return scale * jax.random.normal(key) + 0 * x


def test_random_values_depend_on_the_seed_and_the_point_alone(monkeypatch):
    run = functools.partial(jaxattn.sweep, noisy, {"scale": [1, 1]}, random={"x": (2, 3)})
    table = run(draws=500)
    assert table["value"].is_unique
    assert_array_equal(table["x"][:500], table["x"][500:])
    assert stats.kstest(table["value"], "norm").pvalue > 0.01
    assert abs(np.corrcoef(table["x"], table["value"])[0, 1]) < 0.1
    monkeypatch.setattr(devices, "cores", lambda: 7)
    assert_frame_equal(run(draws=500, chunk=37), table, rtol=1e-14)
    assert not run(draws=500, seed=1, chunk=37)["value"].isin(table["value"]).any()
    more = run(random={"y": (0, 1), "x": (2, 3)}, draws=600)
    assert_array_equal(more["x"][:500], table["x"][:500])


def test_distributions():
    random = {"u": Uniform(-1, 3), "l": LogUniform(0.1, 10), "n": Normal(2, 3)}
    table = jaxattn.sweep(lambda **_: 0, random=random, draws=4000)
    laws = {"u": stats.uniform(-1, 4), "l": stats.loguniform(0.1, 10), "n": stats.norm(2, 3)}
    assert all(stats.kstest(table[name], law.cdf).pvalue > 0.01 for name, law in laws.items())


def split(r, budget):
    covariance = jnp.where(jnp.eye(2, dtype=bool), 1, r[..., None, None])
    return attention.solve(covariance, jnp.ones(2), budget)


@pytest.mark.parametrize("batched", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_solvers_status_is_the_rows(batched):
    table = jaxattn.sweep(split, {"r": [0.5, 2], "budget": [3, -1]}, batched=batched)
    assert list(table["status"]) == ["ok", "bad_budget", "indefinite", "indefinite"]
    assert table["variance"][0] == pytest.approx(2 / (1 / 1.5 + 1.5), rel=1e-12)
    assert table["variance"][1:].isna().all()


def test_other_statuses():
    def function(x):
        return {"root": jnp.sqrt(x) / (x - 1), "converged": x != 2, "status": 7 * (x == 3)}

    table = jaxattn.sweep(function, {"x": [-1, 1, 2, 3]})
    assert list(table["status"]) == ["nan", "ok", "not_converged", "failed"]
    assert list(table["result.status"]) == [0, 0, 0, 7]


def test_a_point_that_raises_spoils_no_other():
    table = jaxattn.sweep(lambda x: 2 * eqx.error_if(x, x == 5, "five"), {"x": np.arange(12.0)})
    assert list(table["status"]) == ["error" if x == 5 else "ok" for x in range(12)]
    assert_array_equal(
        table["value"], np.where(table["x"] == 5, np.nan, 2 * table["x"]), nan_expected=True
    )


def test_a_batched_functions_constant_results_are_not_taken_for_points():
    table = jaxattn.sweep(
        lambda x: {"y": x, "same": jnp.arange(3)}, {"x": np.arange(30)}, batched=True, chunk=3
    )
    assert (table[["same_0", "same_1", "same_2"]] == [0, 1, 2]).all(axis=None)


def test_it_compiles_once_and_never_reuses_stale_code(monkeypatch):
    compilations, scale = [], np.array([2.0, 0.0])
    original = kernel.compiled
    monkeypatch.setattr(kernel, "compiled", lambda *a: compilations.append(1) or original(*a))
    monkeypatch.setattr(running, "_RECENT", type(running._RECENT)())

    def function(x):
        return (x * scale).sum()

    for x in (np.arange(101.0), -np.arange(101.0)):
        assert_array_equal(jaxattn.sweep(function, {"x": x}, chunk=10)["value"], 2 * x)
    assert len(compilations) == 1
    scale[1] = 1
    assert_array_equal(jaxattn.sweep(function, {"x": x}, chunk=10)["value"], 3 * x)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_batches_fit_the_memory(platform):
    def function(x):
        return jnp.sort(jnp.sin(x * jnp.arange(10_000.0)))[17]

    program = Program(function, SweepDesign({"x": np.arange(1e5)}, None, None, 0), False)
    batch = program.batch(platform, 4e6, 2, 10**9)
    compiled = kernel.compiled(program.for_platform(platform), program.operands, batch)
    assert 4e5 < compiled.memory_analysis().temp_size_in_bytes <= 4e6


def test_what_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "host_bytes", lambda: 1e6)
    monkeypatch.setattr(devices, "device_bytes", lambda: 1e6)
    with pytest.raises(ValueError, match="give a folder"):
        jaxattn.sweep(lambda x: x, {"x": np.arange(1e5)})
    with pytest.raises(ValueError, match="more than the device has"):
        jaxattn.sweep(lambda x: jnp.sort(jnp.sin(x * jnp.arange(1e6)))[9], {"x": [1.0]})


def test_progress_counts_up_to_the_total():
    seen = []
    jaxattn.sweep(lambda x: x, {"x": range(10)}, chunk=4, progress=lambda *now: seen.append(now))
    assert (len(seen), seen[-1], seen) == (3, (10, 10), sorted(seen))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": None}, "give a grid"),
        ({"grid": [1, 2]}, "grid must be a dict"),
        ({"grid": {"x": []}}, "at least one value"),
        ({"grid": {"x": ["a"]}}, "To label values"),
        ({"grid": {"x": [1, None]}}, "must hold numbers"),
        ({"grid": {"x": [[1], [1, 2]]}}, "one type and shape"),
        ({"grid": {"x": [2**40]}, "dtype": "float32"}, "too large"),
        ({"grid": {"y": [1]}}, "by name"),
        ({"grid": {"status": [1]}}, "other than"),
        ({"grid": dict.fromkeys("xyz", range(2000))}, "limit"),
        ({"random": {"x": (0, 1)}, "draws": 2}, "twice"),
        ({"grid": None, "random": {"x": (0, 1)}}, "number of draws"),
        ({"grid": None, "random": {"x": (1, 0)}, "draws": 2}, "low below high"),
        ({"draws": 0}, "draws must"),
        ({"seed": -1}, "seed must"),
        ({"chunk": 0.5}, "chunk must"),
        ({"dtype": "half"}, "dtype must"),
        ({"function": lambda x: None}, "must return numbers"),
        ({"function": lambda x: {"name": "a"}}, "'name' is str"),
        ({"function": lambda x: x * 1j}, "real numbers"),
        ({"function": lambda x: x * jnp.ones((200, 200))}, "40,000 numbers"),
        ({"function": lambda x: x.sum(), "batched": True}, "first axis"),
        ({"function": lambda x: x[:, None] * x, "batched": True}, "other points"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxattn.sweep(**{"function": lambda x: x, "grid": {"x": [1]}} | arguments)


def in_new_process(program, **environment):
    command = [sys.executable, "-W", "error", "-c", program]
    options = {"capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run(command, env=os.environ | environment, **options)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_several_devices_share_the_points_and_resume_what_one_began(tmp_path):
    program = f"""
import sys
sys.path[:0] = {list(map(str, Path(__file__).parents[:2]))!r}
import jax, jaxattn, test_sweep
from jaxattn.sweeping import running
assert jax.local_device_count() == 3
test_sweep.on_devices({str(tmp_path)!r})
assert all(len(each.output_shardings[0].device_set) == 3 for each in running._RECENT.values())
assert len(running._RECENT) == 2
"""
    expected = [stored.read() for stored in on_devices(tmp_path, chunk=20)]
    for part in sorted(tmp_path.glob("*/*.parquet"))[1::2]:
        part.unlink()
    in_new_process(program, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3")
    for name, table in zip(("random", "solved"), expected, strict=True):
        found = jaxattn.sweeping.Stored(tmp_path / name).read()
        assert_frame_equal(found, table, atol=1e-14, rtol=1e-12, nan_expected=name == "solved")


def on_devices(folder, **options):
    random = {"random": {"x": (0, 1)}, "draws": 50, "out": f"{folder}/random"}
    grid = {"r": np.linspace(-0.9, 1.1, 50), "budget": [1, 2]}
    return (
        jaxattn.sweep(noisy, {"scale": [1, 2]}, **random, **options),
        jaxattn.sweep(split, grid, batched=True, out=f"{folder}/solved", **options),
    )


@pytest.mark.slow
def test_a_function_that_uses_lapack_does_not_hang():
    in_new_process("""
import jax.numpy as jnp, numpy as np, jaxattn
def function(r):
    matrix = (1 - r) * jnp.eye(8) + r
    solved = jnp.linalg.solve(matrix, jnp.ones(8))[0]
    return solved, jnp.linalg.eigvalsh(matrix)[-1], jnp.linalg.cholesky(matrix)[1, 0]
table = jaxattn.sweep(function, {"r": (r := np.linspace(0, 0.9, 100_000))})
expected = np.c_[1 / (1 + 7 * r), 1 + 7 * r, r]
assert np.allclose(table[["value_0", "value_1", "value_2"]], expected, rtol=1e-7, atol=1e-12)
""")
