"""The optimizer. Weights, gradients and moments are float32, whatever the model computes in."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from baton.config import OptimConfig
from baton.model.names import is_of_tower
from baton.model.ranks import Ranks
from baton.model.spread import Spread, local


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. No step has a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    floor = config.min_lr_ratio
    return config.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2)


class Optimizer:
    """bfloat16 would round an update of 1e-6 away, so such weights get a float32 master copy."""

    def __init__(
        self,
        model: nn.Module,
        config: OptimConfig,
        steps: int,
        exact_weights: Mapping[str, Tensor] | None = None,
        ranks: Ranks | None = None,
        spread: Spread | None = None,
    ) -> None:
        self._config, self._steps, self._spread = config, steps, spread
        self.ranks = ranks or Ranks()
        self.masters: dict[str, Tensor] = {}
        self._rounded: list[tuple[Tensor, Tensor]] = []
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            # Fused AdamW walks a weight and its gradient in memory order, so they must agree.
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
            master: Tensor = parameter
            if parameter.dtype != torch.float32:
                start = exact_weights[name] if exact_weights else parameter
                master = torch.empty_like(parameter, dtype=torch.float32).copy_(start.detach())
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self._rounded.append((parameter, master))
            self.masters[name] = master
        masters = list(self.masters.values())
        # Decay is all that would ever move a tower.
        groups = [
            {"params": chosen, "weight_decay": decay}
            for is_tower, decay in ((False, config.weight_decay), (True, 0.0))
            if (chosen := [m for n, m in self.masters.items() if is_of_tower(n) == is_tower])
        ]
        self.inner: torch.optim.Optimizer
        if config.name == "adamw":
            self.inner = torch.optim.AdamW(groups, config.lr, config.betas, fused=True)
            # torch would allocate the moments after the first backward pass. A run that does not
            # fit would then fail only at its second step, and they would fragment the memory.
            for master in masters:
                moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
                self.inner.state[master] = {"step": local(master).new_zeros(()), **moments}
        else:
            self.inner = torch.optim.SGD(groups, config.lr)

    def gradient_bytes(self) -> int:
        return sum(local(master).nbytes for master in self.masters.values())

    def state(self, *, with_weights: bool) -> list[Tensor]:
        """This rank's moments and master copies, and if asked the float32 weights themselves."""
        moments = [t for state in self.inner.state.values() for t in state.values() if t.ndim]
        masters = self.masters.values() if with_weights else [m for _, m in self._rounded]
        return [local(tensor) for tensor in (*moments, *masters)]

    def begin(self) -> None:
        """Give every weight a zero gradient, which micro-batches then add to in place."""
        self.end()
        for master in self.masters.values():
            master.grad = torch.zeros_like(master)

    @torch.no_grad()
    def apply(self, step: int) -> float:
        """Clip and update. Returns the norm before clipping; if it is not finite, nothing moves."""
        named = {name: local(m.grad) for name, m in self.masters.items() if m.grad is not None}
        grads = list(named.values())
        self.ranks.sum_over("copies", grads)
        counted = self._spread.settle(named) if self._spread else grads
        # In pieces, because one float32 sum over a billion squares loses several digits.
        pieces = [piece for grad in counted for piece in grad.view(-1).split(2**20)]
        norm = math.hypot(*self.ranks.gather_in_copy(nn.utils.get_total_norm(pieces).item()))
        if not math.isfinite(norm):
            return norm
        limit = self._config.max_grad_norm
        if limit is not None and norm > limit:
            for grad in grads:
                grad *= limit / (norm + 1e-6)
        for group in self.inner.param_groups:
            group["lr"] = self.rate(step)
        self.inner.step()
        self.round_weights()
        return norm

    @torch.no_grad()
    def round_weights(self) -> None:
        for parameter, master in self._rounded:
            parameter.copy_(master)

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """The moments by weight. Rates and betas come from the config, which may have changed."""
        whole = self._spread.whole if self._spread else lambda _, own: own
        return {
            name: {key: whole(name, own) for key, own in self.inner.state.get(master, {}).items()}
            for name, master in self.masters.items()
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, moments in self.state_dict().items():
            for key, tensor in moments.items():
                if not local(tensor).is_set_to(local(state[name][key])):
                    tensor.copy_(state[name][key])

    def end(self) -> None:
        """Free the gradients, whose memory the sampler can use."""
        self.inner.zero_grad(set_to_none=True)

    def rate(self, step: int) -> float:
        return learning_rate(self._config, step, self._steps)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Sum micro-batches in float32."""
    if (grad := parameter.grad) is not None:
        assert master.grad is not None
        master.grad.add_(grad.float() if grad.is_sparse else grad)
        parameter.grad = None
