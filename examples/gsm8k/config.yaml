# GRPO on GSM8K for one GPU of 40 GB or more. This example has not been run.
#
#   pip install ".[datasets]"
#   baton train examples/gsm8k/config.yaml --dry-run
#   baton train examples/gsm8k/config.yaml
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: openai/gsm8k:main:train
  val: openai/gsm8k:main:test
  system_prompt: 'Solve the problem step by step. End with a line "#### " followed by the number.'
  max_prompt_tokens: 512
reward:
  function: gsm8k
rollout:
  group_size: 8
  max_response_tokens: 512
optim:
  lr: 2e-6
  warmup_steps: 5
train:
  steps: 200
  prompts_per_step: 64
  eval_every: 20
output_dir: runs/gsm8k
