# A sentiment classifier as the reward model: the policy learns to describe dull things positively.
# The held-out prompts are about things that training never names. It runs on a CPU.
#
#   baton train examples/sentiment/config.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  val: val.jsonl
  system_prompt: You are a helpful assistant.
reward_model:
  path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
  text: response
rollout:
  group_size: 8
  max_response_tokens: 20
algorithm:
  kl_coef: 0.05
optim:
  lr: 2e-5
train:
  steps: 12
  prompts_per_step: 4
output_dir: runs/sentiment
