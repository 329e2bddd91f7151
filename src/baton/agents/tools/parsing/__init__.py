"""Read the tool calls in a sampled turn."""
