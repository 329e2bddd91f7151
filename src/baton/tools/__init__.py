"""Tools that a model may call: their schemas, the reading of its calls, and their results."""

from baton.tools.parser import ToolParser as ToolParser
from baton.tools.toolbox import Toolbox as Toolbox
from baton.tools.toolbox import ToolRunner as ToolRunner
