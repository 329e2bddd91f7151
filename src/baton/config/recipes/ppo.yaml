# PPO: a critic's values give each token an advantage, and the KL is in the reward.
algorithm:
  advantage: gae
  loss: ppo
  kl_coef: 0.001
  kl_in: reward
train:
  updates_per_step: 2
