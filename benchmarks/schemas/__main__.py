"""Count the schemas that compile, and the documents that each grammar judges wrongly.

Each line of FILE is a JSON object with a `schema` and its `tests`, each of which has `data` and `valid`, as in
JSONSchemaBench. A document is written as by `json.dumps`, and tokenized as the model's answer would be.
"""

import argparse
import gzip
import json
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.schemas import trial
from benchmarks.schemas.causes import Cause
from benchmarks.schemas.contenders import contenders
from engine.config import Config
from engine.resolve import resolve
from engine.vocabulary import Vocabulary

_NAMES = ("strict", "not strict", "xgrammar", "llguidance")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schemas", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help=".jsonl or .jsonl.gz")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--only", nargs="+", choices=_NAMES, default=_NAMES, help="the columns to measure")
    parser.add_argument("--seconds", type=float, default=10.0, help="the time limit of one compilation")
    parser.add_argument("--verbose", action="store_true", help="name each refusal and each wrong judgement")
    options = parser.parse_args()
    try:
        with (gzip.open if options.file.suffix == ".gz" else open)(options.file, "rt", encoding="utf-8") as lines:
            cases = [json.loads(line) for line in lines if line.strip()]
    except (OSError, ValueError) as error:
        parser.error(f"{options.file} cannot be read: {error}")
    vocabulary = Vocabulary.from_tokenizer(resolve(Config(options.model)).tokenizer)
    known = contenders(vocabulary, [min(vocabulary.special_ids)])
    columns: dict[str, list[trial.Result]] = {name: [] for name in options.only}
    for number, case in enumerate(cases):
        for name, results in columns.items():
            results.append(trial.run(known[name], case, vocabulary, options.seconds))
            for remark in results[-1].remarks if options.verbose else ():
                print(f"{case.get('id', number)}, {name}: {remark}", flush=True)
    cells = [_column(results) for results in columns.values()]
    print(f"| of {len(cases)} schemas | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for row in cells[0]:
        print(f"| {row} | {' | '.join(column[row] for column in cells)} |")


def _column(results: Sequence[trial.Result]) -> dict[str, str]:
    counts = sum((result.counts for result in results), Counter[str]())
    classed = sum(counts[cause] for cause in Cause) == counts["rejected"]
    return {
        "compiled": str(counts["compiled"]),
        "with no keyword reported as unenforced": str(counts["whole"]),
        "past the time limit": str(counts["late"]),
        "crashed, or matching did not end": str(counts["unfinished"]),
        "invalid documents accepted, where fully enforced": f"{counts['accepted']} of {counts['invalid']}",
        "valid documents rejected": f"{counts['rejected']} of {counts['valid']}",
        **{f"… {cause}": str(counts[cause]) if classed else "" for cause in Cause},
        "ms to compile: median, most": _spread([result.compile_seconds for result in results]),
        "ms a token, by schema: median, most": _spread([result.token_seconds for result in results]),
    }


def _spread(seconds: Sequence[float | None]) -> str:
    known = [1000 * each for each in seconds if each is not None]
    return f"{statistics.median(known):.2f}, {max(known):.2f}" if known else ""


if __name__ == "__main__":
    main()
