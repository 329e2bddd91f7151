# RLOO: each response against the mean of its siblings, as one action, with the KL in the reward.
algorithm:
  advantage: rloo
  loss: ppo
  aggregation: seq-mean-token-sum
  kl_coef: 0.001
  kl_in: reward
