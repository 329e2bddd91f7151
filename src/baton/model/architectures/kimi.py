"""Kimi K2.5 and K2.6, which are a tower before DeepSeek-V3's architecture."""

from baton.model.architectures.base import Architecture

ARCHITECTURES = {"kimi_k25": Architecture()}
