import gzip
import json
import sys

from benchmarks.schemas.__main__ import main
from test_support.models import write_tiny_model

PAIR = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string", "format": "time"}}}
CASES = [
    (PAIR, [{"a": 1}, {"a": 1.0}, {"b": "10:00:00Z", "a": 1}, {"a": 1, "c": 2}, {"b": "23:59:60Z"}], [{"a": "1"}]),
    ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [[1, 2]], [[1, 1]]),
]


def test_the_table_counts_each_outcome_and_classes_the_rejections(tmp_path, monkeypatch, capsys):
    with gzip.open(file := tmp_path / "cases.jsonl.gz", "wt") as lines:
        for schema, valid, invalid in CASES:
            tests = [{"valid": each is valid, "data": data} for each in (valid, invalid) for data in each]
            print(json.dumps({"schema": schema, "tests": tests}), file=lines)
    monkeypatch.setattr(
        sys, "argv", ["schemas", str(file), f"--model={write_tiny_model(tmp_path / 'model')}", "--seconds=120"]
    )
    main()
    rows = {
        name: cells for name, *cells in (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    }
    assert rows["compiled"] == ["1", "2", "2", "1"]
    assert rows["invalid documents accepted, where fully enforced"] == ["0 of 1", "0 of 1", "1 of 2", "0 of 1"]
    assert rows["valid documents rejected"][:2] == ["4 of 5", "4 of 6"]
    assert [cells[0] for name, cells in rows.items() if name.startswith("…")] == ["1"] * 4
