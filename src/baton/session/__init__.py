"""The calls that every training loop is written in."""

from baton.planner.placement import ChunkSize as ChunkSize
from baton.session.run_session import RunSession as RunSession
from baton.session.session import Session as Session
