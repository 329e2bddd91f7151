"""The optimizer. Weights, gradients and moments are float32, whatever the model computes in."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from baton.config import OptimConfig
from baton.parallel.mesh import ParallelDims
from baton.parallel.plan import ShardedParams, local


def learning_rate(config: OptimConfig, step: int, steps: int | None) -> float:
    """The rate of `step`, from 1. Without `steps` it is constant, and past them at its floor."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "constant" or steps is None:
        return config.lr
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps) if step <= steps else 1
    floor = config.min_lr_ratio
    left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.lr * (floor + (1 - floor) * left)


class Optimizer:
    """AdamW or SGD with clipping and a schedule, over one rank's part of the weights.

    bfloat16 would round an update of 1e-6 away, so such weights get a float32 master copy.
    """

    def __init__(
        self,
        model: nn.Module,
        config: OptimConfig,
        steps: int | None,
        exact_weights: Mapping[str, Tensor] | None = None,
        ranks: ParallelDims | None = None,
        sharded: ShardedParams | None = None,
    ) -> None:
        self._config, self._steps, self._sharded = config, steps, sharded
        self.ranks = ranks or ParallelDims()
        self.fixed_lr: float | None = None  # in place of the schedule's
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
                start = (exact_weights or {}).get(name, parameter)
                master = torch.empty_like(parameter, dtype=torch.float32).copy_(start.detach())
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self._rounded.append((parameter, master))
            self.masters[name] = master
        masters = list(self.masters.values())
        groups = [{"params": masters, "weight_decay": config.weight_decay}]
        self.inner: torch.optim.Optimizer
        if config.name == "adamw":
            self.inner = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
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

    def scale_gradient(self, factor: float) -> None:
        for master in self.masters.values():
            assert master.grad is not None
            local(master.grad).mul_(factor)

    @torch.no_grad()
    def apply(self, step: int) -> float:
        """Clip and update. Returns the norm before clipping; if it is not finite, nothing moves."""
        named = {name: local(m.grad) for name, m in self.masters.items() if m.grad is not None}
        grads = list(named.values())
        self.ranks.sum_over("dp_replicate", grads)
        counted = self._sharded.reduce_replicated(named) if self._sharded else grads
        # In pieces, because one float32 sum over a billion squares loses several digits.
        pieces = [piece for grad in counted for piece in grad.view(-1).split(2**20)]
        norm = math.hypot(*self.ranks.gather_in_replica(nn.utils.get_total_norm(pieces).item()))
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
        whole = self._sharded.whole if self._sharded else lambda _, own: own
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
        scheduled = learning_rate(self._config, step, self._steps)
        return scheduled if self.fixed_lr is None else self.fixed_lr


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Sum micro-batches in float32."""
    if (grad := parameter.grad) is not None:
        assert master.grad is not None
        master.grad.add_(grad.float() if grad.is_sparse else grad)
        parameter.grad = None


# Terms are rounded to multiples of 2**-40, which float64 adds without any rounding up to 2**13.
# A larger entry is rounded as float64 always is, 29 bits below what float32 keeps of it.
_STEPS_PER_UNIT = 2.0**40


class ExactSum:
    """A sum of gradients whose every bit is the same in whichever order they come."""

    def __init__(self, weights: Mapping[str, Tensor], block: int) -> None:
        """`block` numbers are worked on at a time."""
        self._weights, self._block = weights, block
        self._totals: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self) -> None:
        """Add the weights' gradients, which are of no use afterwards."""
        for name, weight in self._weights.items():
            if weight.grad is None:
                continue
            if name not in self._totals:
                self._totals[name] = torch.zeros_like(local(weight.grad), dtype=torch.float64)
            for grad, total in self._blocks(weight.grad, self._totals[name]):
                total.add_(grad.mul_(_STEPS_PER_UNIT).round_())

    @torch.no_grad()
    def move_to_gradients(self, scale: float) -> None:
        while self._totals:
            name, whole = self._totals.popitem()
            weight = self._weights[name]
            if weight.grad is None:
                weight.grad = torch.empty_like(weight)
            for grad, total in self._blocks(weight.grad, whole):
                grad.copy_(total.mul_(scale / _STEPS_PER_UNIT))

    def _blocks(self, grad: Tensor, total: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        grads, totals = (each.view(-1).split(self._block) for each in (local(grad), total))
        return zip(grads, totals, strict=True)
