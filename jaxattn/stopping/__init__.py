"""Optimal stopping, after Fudenberg, Strack and Strzalecki."""

from jaxattn.stopping.certain import CertainDifference
from jaxattn.stopping.general import Solution, Status, solve
from jaxattn.stopping.inverse import implied_cost
from jaxattn.stopping.uncertain import UncertainDifference

__all__ = [
    "CertainDifference",
    "Solution",
    "Status",
    "UncertainDifference",
    "implied_cost",
    "solve",
]
