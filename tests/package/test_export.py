"""Every main kernel lowers for CUDA and TPU, and never calls on the host. None is run here."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from preparing import prepare

from jaxattn import attention, ddm, deadline, learning, stopping
from jaxattn._numerics import devices
from jaxattn.fitting.optimise import lanes, objective
from jaxattn.fitting.optimise.layout import Layout
from jaxattn.sweeping import kernel
from jaxattn.sweeping.design import SweepDesign
from jaxattn.sweeping.program import Program

RT, CHOICE = np.linspace(0.4, 3, 8), np.arange(8) % 2
COVARIANCE, WEIGHTS = np.eye(3) + 0.3, np.array([1.0, 2, -1])
# What the compilers for accelerators carry out themselves.
ON_DEVICE = re.compile(r"Sharding|xla\.sdy\..*|SPMD.*|mhlo\.(topk|erf)|cu_threefry2x32.*")


@pytest.fixture(autouse=True, scope="module")
def _as_on_an_accelerator():
    """Take the branches that an accelerator takes, and none traced earlier for the CPU."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield


def host_calls(function, arguments, platforms):
    """Export a function, and list what it would ask of the host."""
    exported = jax.export.export(jax.jit(function), platforms=platforms)(*arguments)
    text = exported.mlir_module()
    targets = re.findall(r'custom_call @"?([\w.]+)|call_target_name = "([\w.]+)', text)
    transfers = re.findall(r"stablehlo\.(send|recv|infeed|outfeed)\b", text)
    return [name for name in map("".join, targets) if not ON_DEVICE.fullmatch(name)] + transfers


def test_the_check_sees_the_host():
    assert "lapack" in host_calls(jnp.linalg.cholesky, [COVARIANCE], ["cpu"])[0]
    with pytest.raises((ValueError, NotImplementedError), match=r"callback|lowering platform"):
        host_calls(lambda x: jax.pure_callback(np.sin, x, x), [RT], ["cuda"])


def key():
    return jax.random.key(0)


def density(boundary, drift=lambda x: x, **options):
    return lambda x: ddm.DDM(drift(x), boundary(x), 1.0, 0.1, 0.2, **options).log_prob(RT, CHOICE)


def curved(x):
    return ddm.DDM(x, ddm.Hyperbolic(x, 0.2))


def screening(x):
    costs = {"false_alarm_cost": 10, "miss_cost": 12, "delay_cost": 0.05, "event_cost": 14}
    kernels = [[0.9, 0.1], [0.5, 0.5]], [[0.5, 0.5], [0.1, 0.9]]
    return deadline.Problem(*kernels, 0.03 * x, 4, sample_cost=x, **costs)


def diffusion(x):
    costs = dict.fromkeys(("false_alarm_cost", "miss_cost", "delay_cost", "event_cost"), 1.0)
    levels = np.linspace(-1, 1, 5)
    return deadline.Problem.from_diffusion(0, x, 1, 0.9, 4, levels=levels, sample_cost=1, **costs)


def correlated(x):
    return learning.Correlated(x * WEIGHTS, x * COVARIANCE)


def simulated(prior, policy, **options):
    def run(x):
        problem = learning.Problem(prior(x), 4, **options)
        return learning.simulate(key(), problem, policy, 16).opportunity_cost.value

    return run


def piecewise(x):
    return ddm.Piecewise(x * WEIGHTS, [0.3, 0.9])


DIFFERENTIABLE = {
    "ddm linear": density(lambda x: ddm.Linear(x, 0.1), lapse=0.02),
    "ddm Weibull": density(lambda x: ddm.Weibull(x, 2.0, 1.5)),
    "ddm own boundary": density(lambda x: lambda t: x / jnp.sqrt(1 + t)),
    "ddm spreads": density(ddm.Constant, drift_sd=0.5, start_range=0.2, non_decision_range=0.1),
    "ddm piecewise drift": density(lambda x: ddm.Exponential(x, 0.2), piecewise),
    "ddm leak": density(ddm.Constant, lambda x: ddm.Leaky(x, 0.5 * x)),
    "ddm distribution": lambda x: curved(x).cdf(RT, CHOICE) + curved(x).mean(),
    "ddm simulated density": lambda x: ddm.path_log_prob(key(), curved(x), RT, CHOICE).value,
    "stopping uncertain": lambda x: stopping.UncertainDifference(x, 1.0).value(0.1, RT),
    "stopping certain": lambda x: stopping.CertainDifference(x, 1.0).value(),
    "stopping solve": lambda x: stopping.solve(x, lambda t: 2 / (1 + t), 3.0).belief(RT),
    "attention variance": lambda x: attention.posterior_variance(x * COVARIANCE, WEIGHTS, RT[:3]),
    "attention solve": lambda x: attention.solve(x * COVARIANCE, WEIGHTS, x * RT).attention,
    "attention path": lambda x: attention.path(x * COVARIANCE, WEIGHTS).at(RT),
    "learning independent": lambda x: learning.log_knowledge_gradient(
        learning.Independent(WEIGHTS, x), x
    ),
    "learning correlated": lambda x: learning.log_knowledge_gradient(correlated(x), x),
    "learning Bernoulli index": lambda x: learning.gittins_bernoulli(x + RT, 2.0, 0.9),
    "learning normal index": lambda x: learning.gittins_normal(0.0, x * RT, 1.0, 0.9),
    "deadline solve": lambda x: deadline.solve(screening(x), points=128).risk(0.3, 0),
    "deadline diffusion": lambda x: diffusion(x).kernel_1,
}
RANDOM = {
    "ddm sample": lambda x: curved(x).sample(key(), (8,)),
    "ddm paths": lambda x: ddm.simulate_paths(key(), curved(x), 8).rt,
    "learning simulate": simulated(correlated, learning.KnowledgeGradient(), noise_variance=1.0),
    "learning bandit": simulated(lambda x: learning.Beta(x * RT, 1.0), learning.Thompson()),
    "deadline simulate": lambda x: (
        deadline.simulate(key(), deadline.solve(screening(x), points=128), 0.3, 0, 16).loss
    ),
}
QUICK = ("ddm linear", "stopping certain", "attention variance", "learning independent")
ALSO_IN_FLOAT64 = (
    *("ddm Weibull", "stopping uncertain", "attention solve"),
    *("learning correlated", "deadline solve"),
)


def with_gradient(name):
    return jax.value_and_grad(lambda x: DIFFERENTIABLE[name](x).sum())


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in DIFFERENTIABLE | RANDOM
    ],
)
def test_float32_for_cuda_and_tpu(name):
    with jax.enable_x64(False):
        function = RANDOM.get(name) or with_gradient(name)
        assert host_calls(function, [np.float32(1)], ["cuda", "tpu"]) == []


@pytest.mark.slow
def test_float64_for_cuda(monkeypatch):
    # A trace that failed above would hold these in float32 for good.
    for name in ("RT", "COVARIANCE", "WEIGHTS"):
        monkeypatch.setitem(globals(), name, globals()[name].copy())
    devices.forget_other_precision()
    for name in ALSO_IN_FLOAT64:
        assert host_calls(with_gradient(name), [np.float64(1)], ["cuda"]) == [], name


def test_a_sweep_over_eight_devices():
    def function(scale, x, key):
        return {"walk": scale * jax.random.normal(key, (4,)).cumsum() + x}

    mesh = AbstractMesh((8,), ("points",))
    with jax.enable_x64(False):
        program = Program(
            function, SweepDesign({"scale": [1.0, 2]}, {"x": (0, 1)}, 10**6, 0), False
        )
        shape = (8 * program.batch("cuda", 1e9, 8, 10**9),)
        points = jax.ShapeDtypeStruct(
            shape, np.int32, sharding=NamedSharding(mesh, PartitionSpec("points"))
        )
        sharded = kernel.sharded(program.for_platform("cuda"), mesh)
        assert host_calls(sharded, [program.operands, points], ["cuda", "tpu"]) == []


@pytest.mark.slow
@pytest.mark.parametrize("boundary", ["constant", "hyperbolic"])
def test_the_fits_kernel(study, boundary, monkeypatch):
    monkeypatch.setattr(lanes.Workers, "compile", lambda _, program: programs.append(program))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    programs = []
    with lanes.workers() as workers:
        own = objective.Objective(Layout(prepare(study, drift="value", boundary=boundary)), workers)
        own.kernel(1, gradient=True), own.kernel(2, gradient=False)
    assert len(set(programs)) == 4
    for program in set(programs):
        assert host_calls(program.function, program.inputs, ["cuda", "tpu"]) == []
