"""Histograms of times, against percentiles of the times themselves."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from loradock.usage import BUCKETS, Histogram


def histogram(times):
    return sum(map(Histogram.of, times), Histogram())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.floats(0.001, 3600), max_size=30), max_size=4).filter(any))
def test_percentiles_of_merged_histograms_are_within_the_stated_error(parts):
    times = [time for part in parts for time in part]
    merged = sum(map(histogram, parts), Histogram())
    assert merged == histogram(sorted(times))
    for percent in (50, 90, 99):
        exact = np.percentile(times, percent, method="inverted_cdf")
        assert abs(merged.percentile(percent) / exact - 1) <= 0.091


def test_any_time_fits_a_histogram_of_bounded_size_and_none_gives_no_percentile():
    extremes = histogram([0, 1e9])
    assert len(extremes.counts) == BUCKETS
    assert extremes.percentile(50) <= 0.001 and extremes.percentile(99) > 3600
    assert Histogram().percentile(50) is None
