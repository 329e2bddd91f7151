# GSPO: one ratio for a whole response. The loss brings its narrow clips and its aggregation.
algorithm:
  advantage: grpo
  loss: gspo
train:
  updates_per_step: 2
