"""Optimal attention across correlated sources, after Liang, Mu and Syrgkanis."""

from jaxattn.attention import providers
from jaxattn.attention.best import Loss, best_plan, loss
from jaxattn.attention.closed_forms import (
    TwoStages,
    dominance_condition,
    two_source_condition,
    two_sources,
)
from jaxattn.attention.discrete import Allocation, Observations, best_allocation, myopic_sequence
from jaxattn.attention.exact import Path, path
from jaxattn.attention.plans import Plan, myopic_plan, optimal_plan
from jaxattn.attention.posterior import (
    hessian,
    marginal_values,
    posterior_covariance,
    posterior_mean,
    posterior_variance,
)
from jaxattn.attention.simulation import Simulation, simulate
from jaxattn.attention.solver import Solution, solve
from jaxattn.attention.status import Status

__all__ = [
    "Allocation",
    "Loss",
    "Observations",
    "Path",
    "Plan",
    "Simulation",
    "Solution",
    "Status",
    "TwoStages",
    "best_allocation",
    "best_plan",
    "dominance_condition",
    "hessian",
    "loss",
    "marginal_values",
    "myopic_plan",
    "myopic_sequence",
    "optimal_plan",
    "path",
    "posterior_covariance",
    "posterior_mean",
    "posterior_variance",
    "providers",
    "simulate",
    "solve",
    "two_source_condition",
    "two_sources",
]
