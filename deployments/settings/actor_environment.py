"""The environment variables of the application's actors."""

import os


def actor_environment(traces: bool = False) -> dict[str, str]:
    """Ray's dashboard shows these, so OpenTelemetry's, which may hold a secret, go only where they are used."""
    return {
        # Ray's own 15 would put the model below every other program.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness") or "0",  # noqa: SIM112
        # Both deployments are purely asynchronous, so Serve's extra threads would only add hand-overs.
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
        **{name: value for name, value in os.environ.items() if traces and name.startswith("OTEL_")},
    }
