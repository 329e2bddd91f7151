"""What a hand-over carries of a model."""

import published
import torch

from baton.model.handover import handed_over


@torch.no_grad()
def test_it_brings_stored_buffers_and_no_tower(pair):
    trainer, sampler = (published.build("gemma4") for _ in range(2))
    for tensor in sampler.state_dict().values():
        tensor.fill_(torch.nan)
    manager, _ = pair(handed_over(trainer), handed_over(sampler), bucket_bytes=2**20)
    manager.update_weights()
    sent = trainer.state_dict()
    assert any(name.endswith("layer_scalar") for name in sent)
    for name, tensor in sampler.state_dict().items():
        assert tensor.isnan().all() if published.OF_TOWER.search(name) else tensor.equal(sent[name])
