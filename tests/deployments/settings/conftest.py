import logging

import pytest


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("forerun"), "propagate", True)
    caplog.set_level(logging.INFO, "forerun")
    return caplog
