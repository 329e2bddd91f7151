model:
  path: /example/start
  dtype: float32
  trust_remote_code: false
data:
  train: /example/rows.jsonl
  val: null
  prompt_key: null
  answer_key: null
  system_prompt: null
  max_prompt_tokens: null
  shuffle: true
  raw_text: false
  chat_template: null
  template_kwargs: {}
reward:
  function: /example/reward.py:score
  weights: null
  kwargs: {}
  timeout_s: 30.0
  workers: 0
  max_failure_rate: 0.5
rollout:
  group_size: 4
  max_response_tokens: 6
  temperature: 1.0
  top_p: 1.0
  top_k: null
  cache_mb: null
  engine: native
  engine_kwargs: {}
  tensor_parallel: 1
  max_lag: 0
algorithm:
  advantage: grpo
  loss: ppo
  aggregation: token-mean
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  kl_coef: 0.0
  importance: auto
  importance_limit: 2.0
  importance_normalize: false
  rejection: {}
  bypass: null
optim:
  name: adamw
  lr: 0.01
  schedule: constant
  warmup_steps: 3
  min_lr_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
train:
  steps: 2
  prompts_per_step: 2
  updates_per_step: 1
  micro_batch_tokens: null
  recompute: null
  offload: false
  seed: 0
  eval_every: null
  max_logprob_gap: null
checkpoint:
  every: null
  minutes: 15.0
  keep: null
  resume: auto
  dir: null
cluster:
  runtime: ray
  address: null
  timeout_s: 1800.0
  max_restarts: 3
  trainers: 2
  shard_size: null
  samplers: 1
  colocate: true
sync:
  backend: auto
  bucket_mb: null
  engine_kwargs: {}
output_dir: /example/run
