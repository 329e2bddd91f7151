"""GLM-4, its mixture of experts (GLM-4.5 to 4.7), and the latent attention of GLM-4.7-Flash."""

from baton.model.architectures.base import Architecture, like_llama, sigmoid_weights

ARCHITECTURES = {
    "glm4": Architecture(norms_outputs=True),
    "glm4_moe": like_llama("Glm4Moe", router=sigmoid_weights, norms_queries=True),
    "glm4_moe_lite": like_llama(
        "Glm4MoeLite", router=sigmoid_weights, latent_attention="Glm4MoeLiteAttention"
    ),
}
