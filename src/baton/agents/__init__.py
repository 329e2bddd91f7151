"""Episodes: from a prompt to a scored response."""

from baton.agents.single_turn import Episodes as Episodes
