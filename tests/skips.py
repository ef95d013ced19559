"""A pytest plugin with which CI runs every test once, and lets none skip unnoticed."""

import pytest

# The only reasons for which CI lets a test skip: what its CPU or its llama.cpp may lack, a GPU, and
# outside data.
ALLOWED_SKIPS = ("this CPU ", "this llama.cpp predates ", "needs a GPU", "../shared/data")
PASSED = "tritspec/passed"


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips", action="store_true", help="fail a test that skips for an unlisted reason"
    )
    parser.addoption("--the-rest", action="store_true", help="run only what the last plain run did not pass")


def pytest_collection_modifyitems(config, items):
    if config.getoption("the_rest"):
        passed = set(config.cache.get(PASSED, []))
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache") and not hasattr(config, "workerinput") and not config.getoption("the_rest"):
        config.cache.set(PASSED, [report.nodeid for report in terminalreporter.stats.get("passed", [])])


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_unlisted_skip((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_unlisted_skip((yield), item.config)


def _fail_unlisted_skip(report, config):
    if config.getoption("strict_skips") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if not any(allowed in reason for allowed in ALLOWED_SKIPS):
            report.outcome = "failed"
            report.longrepr = f"this test may not be skipped: {reason}"
    return report
