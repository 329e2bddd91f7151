"""Episodes: from a prompt, through an agent's turns and tools, to a scored response."""

from baton.agents.chat import Chat
from baton.agents.collector import Collector as Collector
from baton.agents.registry import Agents as Agents

__all__ = ["Chat"]
