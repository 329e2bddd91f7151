# python examples/calculator/calculator.py && baton train examples/calculator/config.yaml
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: train.jsonl
  val: val.jsonl
tools:
  use: calculator.py:calculate
reward:
  function: calculator.py:right
rollout:
  max_response_tokens: 256
  max_turns: 4
train:
  eval_every: 16
output_dir: runs/calculator
