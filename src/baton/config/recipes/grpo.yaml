# GRPO as in DeepSeekMath: a group's rewards standardised, and the KL in the loss.
algorithm:
  advantage: grpo
  loss: ppo
  aggregation: seq-mean-token-mean
  kl_coef: 0.001
