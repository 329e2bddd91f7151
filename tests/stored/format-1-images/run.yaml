model: {path: start, dtype: float32}
data:
  train: [pictures.jsonl, words.jsonl]
  weights: [2, 1]
  curriculum: true
  val: val.jsonl
reward: {function: "reward.py:score", workers: 0}
rollout: {group_size: 2, max_response_tokens: 4}
optim: {name: sgd, lr: 0.1}
train: {steps: 2, prompts_per_step: 3, eval_every: 2}
tracking: {rollouts: 0.3}
output_dir: run
