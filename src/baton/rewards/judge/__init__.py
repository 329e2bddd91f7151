"""A language model behind an OpenAI-compatible endpoint, as a reward."""

from baton.rewards.judge.judge import Judge as Judge
