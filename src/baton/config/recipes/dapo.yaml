# DAPO: a higher upper clip, dynamic sampling, a mean over tokens, and the overlong penalty.
algorithm:
  advantage: grpo
  loss: ppo
  aggregation: token-mean
  clip_high: 0.28
  dual_clip: 10
  max_refills: 10
  overlong_share: 0.2
train:
  updates_per_step: 2
