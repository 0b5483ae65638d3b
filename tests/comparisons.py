"""Comparisons that fail on NaN, which is the package's signal of failure.

Those of NumPy and pandas take NaN as equal to NaN, so two failed results would agree. A test that
expects a NaN says so with `np.isnan`, or passes `nan_expected=True`.
"""

import numpy as np
import pandas as pd


def _refuse_nan(actual, desired, nan_expected):
    has_nan = [bool(np.any(side != side)) for side in map(np.asarray, (actual, desired))]
    if nan_expected:
        assert all(has_nan), "a NaN was expected on both sides"
    else:
        assert not any(has_nan), f"NaN in a comparison of\n{actual}\nwith\n{desired}"


def assert_allclose(actual, desired, rtol=1e-7, atol=0, *, nan_expected=False, **options):
    __tracebackhide__ = True
    _refuse_nan(actual, desired, nan_expected)
    np.testing.assert_allclose(actual, desired, rtol, atol, **options)


def assert_array_equal(actual, desired, *, nan_expected=False, **options):
    __tracebackhide__ = True
    _refuse_nan(actual, desired, nan_expected)
    np.testing.assert_array_equal(actual, desired, **options)


def assert_frame_equal(actual, desired, *, nan_expected=False, **options):
    """Compare two tables. Even where NaN is expected, no column may hold only that."""
    __tracebackhide__ = True
    pd.testing.assert_frame_equal(actual, desired, **options)
    empty = actual.select_dtypes("number").isna()
    assert empty.any(axis=None) == nan_expected, f"NaN in each column:\n{empty.sum()}"
    assert not (nan_expected and empty.all().any()), f"only NaN in {[*empty.columns[empty.all()]]}"


def assert_same_fits(actual, desired):
    """Compare two tables of fits, in which a standard error or another boundary's column is NaN."""
    __tracebackhide__ = True
    pd.testing.assert_frame_equal(actual, desired)
    assert actual["log_likelihood"].notna().all(), f"a fit failed:\n{actual['status']}"
