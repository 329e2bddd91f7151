"""The model's own layers for the batched engine, with attention over tiles of the KV cache."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.device.graphs import Replayer
from baton.device.upload import upload
from baton.model import Policy
from baton.model.attention import AttentionMetadata, KeyPath, Tiles, tile_runs
from baton.sampler.cache import KVCache
from baton.sampler.engine import Job, Run
from baton.sampler.tiling import describe, padded_call, sibling_tiles, tight_calls, to_tiles


class TiledForward:
    def __init__(self, policy: Policy, weights_move: bool) -> None:
        self._policy, self._replayer = policy, Replayer(policy.device)
        self.keeps_cache = policy.tuning.replays_decoding and not weights_move

    def reset(self) -> None:
        self._replayer.clear()

    def hidden(
        self, cache: KVCache, runs: Sequence[Run], running: Mapping[Job, KeyPath]
    ) -> tuple[list[Job], Tensor]:
        sizes, device = self._policy.tuning, self._policy.device
        tiles = sibling_tiles(running, sizes)
        replays = sizes.replays_decoding and not runs and not self._replayer.failed
        padded = padded_call(tiles, sizes) if replays else None
        calls = [padded] if padded else tight_calls(tiles, sizes)
        jobs = [job for call in calls for tile in call.tiles for job in tile]
        arrays = [array for call in calls for array in describe(call, running, cache.spare_slot)]
        if padded:
            real = upload(np.flatnonzero(arrays[0][2] != cache.spare_slot), device)
            decode = partial(self._forward, cache, [], [])
            return jobs, self._replayer(decode, *map(torch.from_numpy, arrays)).index_select(
                0, real
            )
        rows = [
            [token for new, _ in runs for token in new],
            [n for new, path in runs for n in range(len(path) - len(new), len(path))],
            [slot for new, path in runs for slot in path[-len(new) :].tolist()],
        ]
        return jobs, self._forward(
            cache,
            [upload(rows, device)] if runs else [],
            tile_runs([(path, len(new)) for new, path in runs], device),
            *(upload(array, device) for array in arrays),
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self._policy.head.logits(hidden)

    def _forward(
        self, cache: KVCache, parts: list[Tensor], tiles: list[Tiles], *described: Tensor
    ) -> Tensor:
        """Each of `parts` holds tokens, their positions and their slots."""
        queries, keys, routers = described[::2], described[1::2], self._policy.routers
        rows = torch.cat([*parts, *(part.flatten(1) for part in queries)], dim=1)
        route = routers and partial(cache.write_route, rows[2], routers)
        tiles = [*tiles, *map(to_tiles, queries, keys)]
        layout = AttentionMetadata(tiles, partial(cache.write, rows[2]), route)
        return self._policy.hidden(rows[0], rows[1], layout)
