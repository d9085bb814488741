"""The kernels hold the scales of integer codes as float16, and checkpoints may have them wider."""

from dataclasses import dataclass, replace

from engine.errors import StartupError
from forerun_kernels.protocol import Quantized


@dataclass
class ScaleRounding:
    """Keeps count of what the rounding changes: most float32 scales, and bfloat16 ones only below 2 ** -17."""

    scales: int = 0
    changed: int = 0
    largest_change: float = 0.0  # of a weight, at most
    where: str = ""

    def to_float16(self, name: str, weight: Quantized) -> Quantized:
        stored, rounded = weight.scales, weight.scales.half()
        if not rounded.isfinite().all():
            raise StartupError(f"{name} has a scale that is not finite in float16, in which the kernels hold it.")
        self.scales += stored.numel()
        if stored.dtype != rounded.dtype:
            changes = (rounded.float() - stored.float()).abs()
            self.changed += int(changes.count_nonzero())
            if (change := float(changes.max()) * (2**weight.bits - 1)) > self.largest_change:
                self.largest_change, self.where = change, name
        return replace(weight, scales=rounded)

    def describe(self) -> str | None:
        """None if nothing changed."""
        if not self.changed:
            return None
        return (
            f"{self.changed:,} of {self.scales:,} scales are rounded to float16, in which the kernels hold them. "
            f"No weight moves by more than {self.largest_change:.2g} (in {self.where})."
        )
