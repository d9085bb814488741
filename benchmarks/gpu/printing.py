"""Tables of times, printed row by row as they are measured."""

import gc
import traceback
from collections.abc import Callable, Iterable, Sequence

import torch


def print_heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (1 + len(columns))}")


def print_row(name: str, time_steps: Callable[[], Iterable[float]]) -> list[float]:
    """One that fails, as for lack of memory, is empty, and leaves the others standing."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        times = list(time_steps())
    except Exception:
        traceback.print_exc()
        times = []
    print(f"| {name} | {' | '.join(f'{seconds * 1e3:.2f}' for seconds in times) or 'failed'} |")
    return times
