# Dr. GRPO: no division by a group's deviation or by a response's length, and no KL.
algorithm:
  advantage: grpo
  divide_by_std: false
  loss: ppo
  aggregation: seq-mean-token-sum-norm
