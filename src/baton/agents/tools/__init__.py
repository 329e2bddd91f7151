"""Tools that a model may call: their schemas, the reading of its calls, and their results."""

from baton.agents.tools.parsing.parser import Parser as Parser
from baton.agents.tools.session import Session as Session
from baton.agents.tools.toolbox import Toolbox as Toolbox
