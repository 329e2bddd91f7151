"""An OpenAI-compatible chat endpoint on loopback for each episode."""

from baton.tools.endpoint.server import Endpoints as Endpoints
