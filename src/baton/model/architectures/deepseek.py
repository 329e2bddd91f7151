"""DeepSeek-V3, which is also Kimi K2's architecture."""

from baton.model.architectures.base import like_llama, sigmoid_weights

ARCHITECTURES = {
    "deepseek_v3": like_llama(
        "DeepseekV3", router=sigmoid_weights, latent_attention="DeepseekV3Attention"
    )
}
