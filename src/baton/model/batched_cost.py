from baton.model.cost import TokenCost


def batched_cost(config, dtype, length):
    return TokenCost.of(config, dtype, False)
