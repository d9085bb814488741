import re
from urllib.parse import urlsplit

import pytest
import yaml

from dashboards.__main__ import generate, main
from deployments.settings.flags import Launch
from test_support.prometheus import DASHBOARDS, dashboards, panels


def read(name):
    return yaml.safe_load((DASHBOARDS / name).read_bytes())


def test_the_committed_files_are_current():
    for name, text in generate("forerun").items():
        assert (DASHBOARDS / name).read_text(encoding="utf-8") == text, "run `python -m dashboards`"


def test_another_prefix_changes_every_metric_name_and_nothing_else(tmp_path):
    main(["--metrics-prefix", "vllm", "--output", str(tmp_path)])
    for name, text in generate("forerun").items():
        assert "forerun:" in text
        assert (tmp_path / name).read_text(encoding="utf-8").split() == text.replace("forerun:", "vllm:").split()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--metrics-prefix=vllm:"], "must be letters, digits and underscores"),
        (["--metrics-prefix="], "must be letters, digits and underscores"),
        (["--output=file"], "cannot be written: Not a directory"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit):
        main(["--output=.", *words])
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_every_series_of_every_panel_obeys_both_filters():
    assert len(panels()) == sum(len(dashboard["panels"]) for dashboard in dashboards())
    for dashboard in dashboards():
        assert [variable["name"] for variable in dashboard["templating"]["list"]] == ["datasource", "model", "replica"]
    for title, panel in panels().items():
        for target in panel["targets"]:
            filtered = re.findall(r'forerun:\w+\{model_name=~"\$model", replica=~"\$replica"', target["expr"])
            assert len(filtered) == target["expr"].count("forerun:") > 0, title


@pytest.mark.parametrize("dashboard", dashboards(), ids=lambda dashboard: dashboard["title"])
def test_panels_fill_the_grid_and_do_not_overlap(dashboard):
    places = [panel["gridPos"] for panel in dashboard["panels"]]
    cells = [(p["y"] + row, p["x"] + column) for p in places for row in range(p["h"]) for column in range(p["w"])]
    assert sorted(cells) == [divmod(cell, 24) for cell in range(len(cells))]


def test_the_compose_file_joins_the_parts_on_loopback():
    services = read("compose.yaml")["services"]
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert service["network_mode"] == "host"

    def mounted(service, path):
        mounts = (volume.split(":")[:2] for volume in services[service]["volumes"])
        (found,) = [source + path.removeprefix(target) for source, target in mounts if path.startswith(target)]
        return DASHBOARDS / found

    flags = dict(flag.split("=") for flag in services["prometheus"]["command"])
    grafana = services["grafana"]["environment"]
    provisioning = mounted("grafana", "/etc/grafana/provisioning")
    (source,) = read(provisioning / "datasources/prometheus.yaml")["datasources"]
    (provider,) = read(provisioning / "dashboards/forerun.yaml")["providers"]
    config = read(mounted("prometheus", flags["--config.file"]))

    assert urlsplit(source["url"]).netloc == flags["--web.listen-address"]
    assert urlsplit(source["url"]).hostname == grafana["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
    assert config["scrape_configs"][0]["static_configs"] == [{"targets": [f"{Launch().host}:{Launch().port}"]}]
    assert len(list(mounted("grafana", provider["options"]["path"]).glob("*.json"))) == 2
    assert mounted("grafana", grafana["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).is_file()
