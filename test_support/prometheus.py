"""A real Prometheus on the shipped configuration, and the dashboards' queries as Grafana would send them."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from test_support.server import free_port, wait_until

DASHBOARDS = Path(__file__).parents[1] / "dashboards"

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="prometheus and promtool are not installed, so the dashboards' queries and the alert rules are not checked",
)


def dashboards():
    return [json.loads(path.read_bytes()) for path in sorted(DASHBOARDS.glob("grafana/dashboards/*.json"))]


def panels():
    return {panel["title"]: panel for dashboard in dashboards() for panel in dashboard["panels"]}


def panel_queries(title, model=".*", replica=".*", window="10m"):
    """By legend, with the variables filled in."""
    values = {"model": model, "replica": replica} | dict.fromkeys(("__range", "__interval", "__rate_interval"), window)
    return {
        target["legendFormat"]: re.sub(r"\$(\w+)", lambda match: values[match[1]], target["expr"])
        for target in panels()[title]["targets"]
    }


def promtool(*words):
    result = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


class Prometheus:
    def __init__(self, http):
        self._http = http
        self._moment = {}

    def get(self, route, **parameters):
        reply = self._http.get(f"/api/v1/{route}", params=parameters)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]

    def query(self, expression):
        """Pairs of labels and value."""
        found = self.get("query", query=expression, **self._moment)["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def hold_at(self, condition):
        """Queries then see the scrape that met the condition. A later one may time out, which hides every gauge."""
        ((_, seconds),) = wait_until(lambda: self.query(f"timestamp(up) and on () ({condition})"))
        self._moment = {"time": seconds + 0.001}

    def panel(self, title, **variables):
        """What the panel shows last, by legend and in order."""
        return {
            legend.replace("{{", "{").replace("}}", "}").format(**labels): value
            for legend, query in panel_queries(title, **variables).items()
            for labels, value in self.query(query)
        }


@contextlib.contextmanager
def scraping(url, folder):
    """Only the target and the pace differ from the shipped configuration."""
    shutil.copytree(DASHBOARDS / "prometheus", folder, dirs_exist_ok=True)
    path = folder / "prometheus.yml"
    config = yaml.safe_load(path.read_bytes())
    config["global"] |= {"scrape_interval": "2s", "evaluation_interval": "1s"}
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [url.removeprefix("http://")]}]
    path.write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={path}", f"--storage.tsdb.path={folder / 'data'}", f"--web.listen-address={address}"]
    with (
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http,
        subprocess.Popen(["prometheus", *flags, "--log.level=warn"]) as process,
    ):

        def ready():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return http.get("/-/ready").status_code == 200

        try:
            wait_until(ready)
            yield Prometheus(http)
        finally:
            process.kill()
