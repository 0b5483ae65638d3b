"""Fits shared out among Dask workers."""

import pytest
from local_cluster import scheduler  # noqa: F401
from pandas.testing import assert_frame_equal

import jaxattn


@pytest.mark.slow
def test_workers_give_the_same_fits(study, scheduler):  # noqa: F811
    options = {"by": "subject", "drift": "0 + value", "boundary": ("constant", "linear")}
    options |= {"intervals": "bootstrap", "resamples": 50, "folds": 3}
    here, there = (
        jaxattn.fit(study, **options, scheduler=each) for each in (None, scheduler.address)
    )
    assert_frame_equal(there.table, here.table)
    assert_frame_equal(there.intervals, here.intervals)
