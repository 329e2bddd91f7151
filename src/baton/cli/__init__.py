"""Commands, the progress display, and errors as a person should read them."""
