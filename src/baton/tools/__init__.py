"""Tools that a model may call: their schemas, the reading of its calls, and their results."""

from baton.tools.parser import Parser as Parser
from baton.tools.runner import ToolRunner as ToolRunner
from baton.tools.toolbox import Toolbox as Toolbox
