"""schemathesis draws requests from the OpenAPI document, while a seeded stream runs beside them.

For a longer run with other requests: FUZZ_EXAMPLES=500 FUZZ_SEED=1 pytest tests/deployments/router/test_fuzz.py
"""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from engine.local import LocalEngine
from engine.worker.startup import start_worker
from test_support.api import HELLO, PATIENCE, EngineBackend, chunks_of, serve, wait_until

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 6))
SEED = int(os.environ.get("FUZZ_SEED", 0))
CHECKS = [not_a_server_error, checks.status_code_conformance, checks.response_schema_conformance]
LAST_EVENTS = r"data: \[DONE\]|event: (message_stop|response\.(completed|incomplete))"
REQUIRED = {
    "messages": HELLO,
    "prompt": "Hello",
    "input": "Hello",
    "max_output_tokens": 3,
    "tokens": [5],
    "max_tokens": 3,
}


@pytest.fixture(scope="module")
def live(api_plan):
    config = replace(api_plan.config, kernels="cpu", num_gpu_blocks_override=512, seed=0)
    plan = replace(api_plan, config=config, max_model_len=512)
    with EngineBackend(LocalEngine(start_worker(plan, threads=1))) as backend, serve(plan, backend) as served:
        yield served


@contextmanager
def undisturbed_stream(live):
    def stream():
        response = live.complete(stream=True, seed=1, temperature=1, ignore_eos=True, max_tokens=48)
        return "".join(chunk["choices"][0]["text"] for chunk in chunks_of(response))

    def repeat():
        texts = {stream()}
        while not done.wait(0.2):
            texts.add(stream())
        return texts

    alone, done = stream(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        assert beside.result() == {alone}


def send(case, **options):
    """Drawn fields mostly contradict each other. So the one at fault is dropped, until the engine gets the rest."""
    limit = "max_output_tokens" if case.path == "/v1/responses" else "max_tokens"
    if isinstance(case.body, dict) and case.body.get(limit) is None:
        case.body[limit] = REQUIRED[limit]
    while True:
        response = case.call(timeout=PATIENCE, **options)
        if "text/event-stream" in response.headers["content-type"][0]:
            assert re.match(LAST_EVENTS, response.text.split("\n\n")[-2])
            assert 'data: {"error"' not in response.text, case.body
            return True
        case.validate_response(response, checks=CHECKS)
        if response.status_code == 200:
            return True
        field = re.match(r"\w*", response.json()["error"]["param"] or "")[0]
        if not field or case.body.get(field) == REQUIRED.get(field):
            return False
        case.body = case.body | {field: REQUIRED.get(field)}


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/tokenize", "/detokenize"]
)
def test_no_request_is_a_server_error_or_disturbs_a_stream(live, path):
    whole_streams = schemathesis.Config.from_dict({"max-stream-events": 10**6})
    operation = schemathesis.openapi.from_dict(live.http.get("/openapi.json").json(), config=whole_streams)[path][
        "POST"
    ]
    served = []

    def fuzz(case):
        served.append(send(case, base_url=str(live.http.base_url), session=session))

    limits = settings(
        max_examples=EXAMPLES, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    with requests.Session() as session, undisturbed_stream(live):
        session.trust_env = False
        for mode in schemathesis.GenerationMode:
            seed(SEED)(limits(given(operation.as_strategy(generation_mode=mode))(fuzz)))()
    print(f"{path}: {sum(served)} of {len(served)} drawn requests were served in the end")
    assert any(served)
    wait_until(lambda: live.backend.engine.scheduler.idle)
    assert live.backend.engine.scheduler.load().used_blocks == 0
