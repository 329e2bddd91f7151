"""Train language models with reinforcement learning."""
