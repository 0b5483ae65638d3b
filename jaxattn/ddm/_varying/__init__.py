"""The solver for a drift that changes within a trial, which marches each trial through time."""
