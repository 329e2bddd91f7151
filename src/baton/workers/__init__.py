"""Each kind of worker beside its typed client, and the set of them that a session owns."""
