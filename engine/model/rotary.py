"""The table from which the kernels rotate queries and keys."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def rotary_table(frequencies: Sequence[float], positions: int, scale: float = 1.0) -> Tensor:
    """float32 [positions, head_dim]: cosines, then sines. Angles are float64, since far ones need the digits."""
    angles = np.outer(np.arange(positions), frequencies)
    return torch.from_numpy(np.concatenate([scale * np.cos(angles), scale * np.sin(angles)], axis=1, dtype=np.float32))
