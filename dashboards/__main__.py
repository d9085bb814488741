"""`python -m dashboards` writes the generated files anew."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.alerts import alert_rules
from dashboards.queries import Queries
from dashboards.serving import serving
from dashboards.speculation import speculation
from engine.config import Config


def generate(prefix: str) -> dict[str, str]:
    """The text of each file, by its path within this folder."""
    rules = yaml.safe_dump(alert_rules(prefix), sort_keys=False, width=120)
    files = {"prometheus/rules.yml": f"# Written by `python -m dashboards` from alerts.py.\n{rules}"}
    for define in speculation, serving:
        text = json.dumps(define(Queries(prefix)).build(), cls=JSONEncoder, indent=2, sort_keys=True)
        files[f"grafana/dashboards/{define.__name__}.json"] = f"{text}\n"
    return files


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m dashboards", description="Writes the dashboards and the alert rules.")
    parser.add_argument("--metrics-prefix", default=Config.metrics_prefix, help="the server's (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent, help="a folder (default: dashboards/)")
    arguments = parser.parse_args(words)
    prefix = arguments.metrics_prefix
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", prefix):
        parser.error(f"--metrics-prefix must be letters, digits and underscores, with no digit first, not {prefix!r}.")
    for name, text in generate(prefix).items():
        path = arguments.output / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            parser.error(f"{path} cannot be written: {error.strerror}.")
        print(path)


if __name__ == "__main__":
    main()
