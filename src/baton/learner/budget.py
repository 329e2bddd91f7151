"""How many tokens a micro-batch holds, and when layers are recomputed."""

from dataclasses import dataclass
from typing import Self

from baton.config import TrainConfig
from baton.device.sizes import Tuning
from baton.model.memory import TokenCost


@dataclass(frozen=True, slots=True)
class Budget:
    tokens: int
    recompute_above: float  # tokens held at once

    @classmethod
    def choose(
        cls, config: TrainConfig, cost: TokenCost, sizes: Tuning, free: int, longest_prompt: int
    ) -> Self:
        """Fit activations into `free` bytes, where the config leaves the choice open."""
        beside = sizes.head_bytes() + longest_prompt * cost.shared
        usable = max(free * sizes.memory_share - beside, 0)
        fits = int(usable / cost.activations)
        # Responses need room beside the prompts that they attend to.
        efficient = max(sizes.micro_batch_tokens, 3 * longest_prompt)
        # Recomputing costs a third more, and so do micro-batches that are very small.
        recompute = config.recompute
        if recompute or (recompute is None and fits < efficient // 8):
            tokens = min(efficient, int(usable / cost.recomputed))
        else:
            tokens = min(efficient, fits)
        above = fits if recompute is None else (0 if recompute else float("inf"))
        return cls(config.micro_batch_tokens or max(tokens, 1), above)

    def recompute(self, tokens: int) -> bool:
        return tokens > self.recompute_above
