"""Testing under a random deadline, after Alaa and van der Schaar."""

from jaxattn._numerics.estimate import Estimate
from jaxattn.deadline._questions import Bounds, Continuation, Decision
from jaxattn.deadline.baselines import (
    Baseline,
    Declaration,
    best_fixed_interval,
    best_sprt,
    declare_at_once,
)
from jaxattn.deadline.beliefs import (
    Forecast,
    ImpossibleObservation,
    belief_given_survival,
    filter_beliefs,
    forecast,
    surprise,
    suspense,
)
from jaxattn.deadline.lookup import Regions, regions
from jaxattn.deadline.policy import Policy
from jaxattn.deadline.problem import Problem
from jaxattn.deadline.simulation import Parts, Paths, Simulation, simulate
from jaxattn.deadline.solver import Sweep, solve, sweep
from jaxattn.deadline.status import Action, Status
from jaxattn.deadline.wald import WaldTest

__all__ = [
    "Action",
    "Baseline",
    "Bounds",
    "Continuation",
    "Decision",
    "Declaration",
    "Estimate",
    "Forecast",
    "ImpossibleObservation",
    "Parts",
    "Paths",
    "Policy",
    "Problem",
    "Regions",
    "Simulation",
    "Status",
    "Sweep",
    "WaldTest",
    "belief_given_survival",
    "best_fixed_interval",
    "best_sprt",
    "declare_at_once",
    "filter_beliefs",
    "forecast",
    "regions",
    "simulate",
    "solve",
    "surprise",
    "suspense",
    "sweep",
]
