"""An OpenAI-compatible chat endpoint on loopback for each episode."""

from baton.agents.endpoint.server import Endpoints as Endpoints
