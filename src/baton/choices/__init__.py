"""Multiple choice, as both the prompt and the reward must see it."""

from baton.choices.options import LIST_KEYS as LIST_KEYS
from baton.choices.options import Options as Options
from baton.choices.options import as_listed as as_listed
from baton.choices.options import choices_in as choices_in
from baton.choices.options import plain as plain
from baton.choices.options import shown_options as shown_options
from baton.choices.options import unpacked as unpacked
from baton.choices.references import References as References
