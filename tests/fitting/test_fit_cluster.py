"""Fits shared out among Dask workers."""

import pytest
from comparisons import assert_frame_equal, assert_same_fits
from local_cluster import scheduler  # noqa: F401

import jaxattn


@pytest.mark.slow
@pytest.mark.computes_much
def test_workers_give_the_same_fits(study, scheduler):  # noqa: F811
    options = {"by": "subject", "drift": "0 + value", "boundary": ("constant", "linear")}
    options |= {"intervals": "bootstrap", "resamples": 50, "folds": 3}
    here, there = (
        jaxattn.fit(study, **options, scheduler=each) for each in (None, scheduler.address)
    )
    assert_same_fits(there.table, here.table)
    assert_frame_equal(there.intervals, here.intervals)
