"""Attention back ends. A pass is planned once on the host, and each layer runs that plan."""

from baton.attention.interface import DecodeRows as DecodeRows
from baton.attention.interface import KeyPath as KeyPath
from baton.attention.interface import LayerShape as LayerShape
from baton.attention.interface import Run as Run
from baton.attention.interface import Scoring as Scoring
from baton.attention.selection import Kernels as Kernels
