"""The solver for a drift that is constant within a trial: one solve serves every drift."""
