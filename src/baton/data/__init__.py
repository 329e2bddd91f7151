"""From data files to tokenised prompts, and the order in which training visits them."""

from baton.data.order import draws as draws
from baton.data.prompts import PromptSet as PromptSet
from baton.data.prompts import load_prompts as load_prompts
