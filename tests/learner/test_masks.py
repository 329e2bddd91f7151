"""A long pass holds no attention mask until backward, as together they grow with its square."""

import parts
import pytest
import reference
import tiny
from torch.multiprocessing.reductions import StorageWeakRef

from baton.model.attention import Tiles

MODELS = {"llama": tiny.model(), "gemma2": tiny.model("gemma2", attn_logit_softcapping=0.4)}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tokens", [200, 60], ids=["one tree", "behind a shared prefix"])
def test_long_pass_holds_one_mask_at_a_time(tune, monkeypatch, kind, recompute, tokens):
    tune(tile_queries=8, head_chunk=2 * tiny.VOCAB)
    model, make, masks, held = MODELS[kind], Tiles._bias, [], []
    batch = [parts.example(model, range(10, 40), range(n, n + 30), n - 55.0) for n in (50, 70)]
    rig = parts.Rig(model, recompute=recompute, micro_batch_tokens=tokens)

    def watched(*arguments):
        mask = make(*arguments)
        masks.append(StorageWeakRef(mask.untyped_storage()))
        held.append(sum(not each.expired() for each in masks))
        return mask

    monkeypatch.setattr(Tiles, "_bias", watched)
    reference.assert_same(rig.gradient(batch), reference.gradients(model, batch))
    assert max(held) == 1
