model:
  path: /example/start
  dtype: auto
  trust_remote_code: false
  lora_rank: 2
  lora_alpha: null
  lora_targets: null
data:
  train: /example/rows.jsonl
  val: null
  prompt_key: null
  answer_key: null
  agent_key: null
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
reward_model:
  path: null
  label: null
  text: auto
  weight: 1.0
  workers: 0
judge:
  url: null
  model: null
  prompt: null
  weight: 1.0
  key_env: null
  kwargs: {}
  concurrency: 16
  retries: 6
  timeout_s: 120.0
rollout:
  group_size: 2
  max_response_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: null
  cache_mb: null
  engine: native
  engine_kwargs: {}
  tensor_parallel: 1
  max_lag: 0
  agent: null
  max_turns: 16
  agent_timeout_s: 600.0
tools:
  use: null
  format: auto
  timeout_s: 60.0
  max_calls: 8
  max_result_chars: 4000
  truncate: middle
  retries: 3
eval:
  samples: 1
  temperature: null
  top_p: 1.0
  top_k: null
  pass_reward: null
algorithm:
  advantage: gae
  advantage_kwargs: {}
  divide_by_std: true
  gamma: 1.0
  lam: 1.0
  loss: ppo
  loss_kwargs: {}
  aggregation: token-mean
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  entropy_coef: 0.0
  kl_coef: 0.001
  kl_in: reward
  kl_estimator: k1
  kl_target: null
  kl_horizon: 10000
  reference: null
  teacher: null
  teacher_coef: 1.0
  max_refills: 0
  refill_metric: null
  overlong_share: 0.0
  overlong_penalty: 1.0
  importance: auto
  importance_limit: 2.0
  importance_normalize: false
  rejection: {}
  bypass: null
critic:
  path: null
  lr: 0.01
  warmup_steps: 0
  clip: 0.5
optim:
  name: adamw
  lr: 0.03
  schedule: constant
  warmup_steps: 0
  warmup_ratio: 0.0
  min_lr_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
train:
  steps: 1
  epochs: null
  prompts_per_step: 2
  updates_per_step: 2
  epochs_per_step: 1
  micro_batch_tokens: null
  recompute: null
  offload: false
  overlap: true
  replay_routing: false
  seed: 0
  eval_every: null
  eval_at_start: true
  max_logprob_gap: null
checkpoint:
  every: null
  minutes: 15.0
  keep: null
  resume: auto
  dir: null
cluster:
  runtime: local
  address: null
  timeout_s: 1800.0
  max_restarts: 3
  trainers: 1
  shard_size: null
  tensor_parallel: 1
  sequence_parallel: 1
  expert_parallel: 1
  device_gb: null
  devices_per_node: null
  samplers: 1
  colocate: true
sync:
  backend: auto
  bucket_mb: null
  engine_kwargs: {}
tracking:
  backends: []
  project: null
  name: null
  samples: 8
  timeout_s: 60.0
verl:
  metrics: false
  reward_manager: null
  overlong_after: 0
  overlong_per_token: 0.0
recipe: ppo
output_dir: /example/runs/start-rows
