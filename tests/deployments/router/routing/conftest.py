import pytest


@pytest.fixture
def quick_beats(monkeypatch):
    for module in "deployments.scheduler.replica", "deployments.router.routing.fleet":
        monkeypatch.setattr(f"{module}.HEARTBEAT_SECONDS", 0.05)
