# REINFORCE++: returns standardised over the whole step, with the KL in the reward and no critic.
algorithm:
  advantage: reinforce_plus_plus
  loss: ppo
  kl_coef: 0.001
  kl_in: reward
