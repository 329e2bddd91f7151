"""From a checkpoint of baton's or verl's to a folder for `from_pretrained`."""

from baton.checkpoint.export.folder import export_model as export_model
from baton.checkpoint.export.folder import replace_model as replace_model
