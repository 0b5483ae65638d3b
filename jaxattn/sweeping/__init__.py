"""Running a JAX function over a grid or a random design, on one machine or many."""

from jaxattn.sweeping.api import sweep
from jaxattn.sweeping.distributions import LogUniform, Normal, Uniform
from jaxattn.sweeping.stored import Stored

__all__ = ["LogUniform", "Normal", "Stored", "Uniform", "sweep"]
