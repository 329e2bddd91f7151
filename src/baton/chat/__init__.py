"""Chat templates: the one way from messages to token ids, for SFT and RL alike."""

from baton.chat.messages import Content as Content
from baton.chat.messages import Notes as Notes
from baton.chat.renderer import Renderer as Renderer
from baton.chat.turns import Template as Template
