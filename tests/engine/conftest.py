import warnings

import pytest

import eagerdbg.engine as E


@pytest.fixture(autouse=True)
def no_numpy_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


@pytest.fixture
def tracker():
    return E.Tracker()


@pytest.fixture
def b(tracker):
    return E.Builder(tracker, "main")
