"""From a checkpoint of baton's or verl's to a folder for `from_pretrained`."""

from baton.checkpoint.export.folder import export_model, replace_model

__all__ = ["export_model", "replace_model"]
