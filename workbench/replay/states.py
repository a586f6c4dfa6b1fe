"""What the replay says of each site."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Added:
    """The error of one module's own work, on exactly the input that it had."""

    error: float  # the worst token's, relative
    allowed: float  # what rounding may add here
    typical: float  # the median token's, with no allowance for numbers too small to store
    local_kl: float | None = None  # for a module that gives logits

    @property
    def excess(self) -> float:
        """Above 1, the module is at fault."""
        return self.error / self.allowed
