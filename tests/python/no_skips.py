"""A pytest plugin under which a skip is a failure, unless the test is marked `gpu`.

It also marks all of tests/python/slow as slow, so that each test is in exactly one of the suites.
"""

from pathlib import Path

import pytest

SLOW = Path(__file__).parent / "slow"


def refuse_skip(report):
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"Only tests marked gpu may be skipped: {report.longrepr}"
        vars(report).pop("wasxfail", None)


def pytest_itemcollected(item):
    if SLOW in item.path.parents:
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu"):
        refuse_skip(report)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    report = yield
    refuse_skip(report)
    return report
