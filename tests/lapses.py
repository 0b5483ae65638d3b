import numpy as np


def default_lapses(rt):
    """The keywords of `ddm.DDM` for the lapses that a fit assumes in a group with these times."""
    rt = np.sort(rt)
    return {"lapse": 0.02, "lapse_max": 2 * rt[int(0.9 * (rt.size - 1))], "lapse_tail": 0.25}
