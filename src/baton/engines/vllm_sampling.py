"""How each of vLLM's two model runners is made to give tempered, uncut log-probabilities.

vLLM's raw log-probabilities leave out the temperature, and its processed ones follow the top-p
cut. So a logits processor turns the logits into the wanted log-probabilities, and vLLM reports the
sampled token's processed logit.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.sample import logits_processor as v1
from vllm.v1.sample.logits_processor.builtin import process_dict_updates
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.sample.logits_processor import interface as v2

from baton.records import Request
from baton.sampler.sampling import sample_tokens


class TemperedLogprobs(v2.LogitsProcessor):
    """For the V2 runner, which then cuts and draws by itself. Nothing waits for the device.

    Its draws are keyed by the seed and the position in the whole sequence, which a resumed
    response keeps.
    """

    def __init__(self, vllm_config: Any, req_states: v2.LogitsProcRequestState) -> None:
        self._temperatures = UvaBackedTensor(req_states.max_num_reqs, dtype=torch.float32)
        self._temperatures.np.fill(1)
        self._temperatures.copy_to_uva()

    @staticmethod
    def options(request: Request) -> dict[str, Any]:
        """The arguments of `SamplingParams` that decide the request's draws."""
        return {
            "temperature": 1.0 if request.temperature else 0.0,  # `apply` has divided already
            "top_p": request.top_p,
            "top_k": request.top_k or 0,
            "seed": request.seed % 2**63,  # it is kept as int64, and -1 would mean none
            "extra_args": {"temperature": request.temperature or 1.0},
        }

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        given = sampling_params.extra_args or {}  # a warm-up has none
        self._temperatures.np[req_idx] = given.get("temperature", 1.0)
        return True

    def apply_staged_writes(self) -> None:
        self._temperatures.copy_to_uva()

    def apply(self, logits: Tensor, ctx: v2.LogitsContext) -> Tensor:
        if (self._temperatures.np[ctx.idx_mapping_np] != 1).any():
            logits /= self._temperatures.gpu[ctx.expanded_idx_mapping][:, None]
        return logits.log_softmax(-1)


_Row = tuple[Request, list[int]]  # with vLLM's own list of its tokens so far


class KeyedDraws(v1.LogitsProcessor):
    """For the V1 runner, whose seeds know no positions. It draws as the native sampler does.

    It leaves one logit a row, which greedy sampling then picks.
    """

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._rows: dict[int, _Row] = {}

    @staticmethod
    def options(request: Request) -> dict[str, Any]:
        """The arguments of `SamplingParams` that decide the request's draws."""
        return {"temperature": 0.0, "extra_args": {"request": replace(request, prompt_ids=())}}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: v1.BatchUpdate | None) -> None:
        process_dict_updates(self._rows, batch_update, _row)

    def apply(self, logits: Tensor) -> Tensor:
        if not self._rows:  # a warm-up
            return logits
        rows = [self._rows[index] for index in range(len(logits))]
        positions = [request.sampled + len(tokens) for request, tokens in rows]
        tokens, logprobs = sample_tokens(logits, [request for request, _ in rows], positions)
        columns = torch.tensor(tokens, device=logits.device)[:, None]
        return logits.fill_(-torch.inf).scatter_(1, columns, logits.new_tensor(logprobs)[:, None])


def _row(params: SamplingParams, prompt_ids: list[int] | None, tokens: list[int]) -> _Row | None:
    return (params.extra_args["request"], tokens) if params.extra_args else None


def processor_for(config: Any) -> type[TemperedLogprobs | KeyedDraws]:
    """The one for the runner that vLLM has chosen."""
    return TemperedLogprobs if config.use_v2_model_runner else KeyedDraws
