"""From a checkpoint of baton's or verl's to a folder for `from_pretrained`."""
