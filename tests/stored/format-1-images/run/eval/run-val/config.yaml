model:
  path: /example/run/model
  config: {}
  adapter: null
  dtype: auto
  kernels: auto
  trust_remote_code: false
  train_tower: false
  processor_kwargs: {}
data:
  val: /example/val.jsonl
  max_val_rows: null
  subset: null
  subset_seed: null
  prompt_key: null
  prompt_template: null
  answer_key: null
  image_key: null
  image_folder: null
  fetch_images: false
  agent_key: null
  system_prompt: null
  max_prompt_tokens: null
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
  max_response_tokens: 4
  cache_mb: null
  engine: native
  engine_kwargs: {}
  tensor_parallel: 1
  agent: null
  max_turns: 16
  agent_timeout_s: 600.0
  stop: []
  env: null
  env_kwargs: {}
  max_episodes: null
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
train:
  offload: false
  seed: 0
cluster:
  runtime: local
  address: null
  timeout_s: 1800.0
  max_restarts: 3
  trainers: 1
  shard_size: 1
  device_gb: null
  devices_per_node: null
  samplers: 1
  colocate: true
  rollout_workers: null
sync:
  backend: auto
  bucket_mb: null
  engine_kwargs: {}
  delta_mb: null
verl:
  dataset_class: null
  dataset_config: {}
  reward_fn_key: null
  reward_manager: null
  overlong_after: 0
  overlong_per_token: 0.0
output_dir: /example/run
