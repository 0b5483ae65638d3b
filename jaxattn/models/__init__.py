"""The protocol behind every fit. Subclass `Model`, and `jaxattn.fit` takes it as `model`."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxattn.models.parameters import NOT_NEGATIVE, POSITIVE, REAL, SHARE, Parameter, Support

if TYPE_CHECKING:
    from jaxattn.models.protocol import Distribution, Model
    from jaxattn.models.responses import Responses

__all__ = [
    "NOT_NEGATIVE",
    "POSITIVE",
    "REAL",
    "SHARE",
    "Distribution",
    "Model",
    "Parameter",
    "Responses",
    "Support",
]
# Loaded on first use, since the command's help reads the declarations and must not wait for JAX.
_HOMES = {"Distribution": "protocol", "Model": "protocol", "Responses": "responses"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
