"""Reading straight from a URL: what comes back, and what it costs in bytes and requests."""

import numpy as np

import waypost

from .support import MIB, train


def test_a_run_loads_from_its_url(bucket):
    state = train("run", 2, 3 * MIB, mirror=bucket.url)
    np.testing.assert_equal(waypost.load(bucket.url), state)
