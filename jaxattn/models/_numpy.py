"""NumPy for the declarations, imported on first use, since the command's help reads them."""

import importlib
from typing import TYPE_CHECKING, Any


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := getattr(importlib.import_module("numpy"), name))
        return found


if TYPE_CHECKING:
    import numpy as np
else:
    np = _OnFirstUse()

__all__ = ["np"]
