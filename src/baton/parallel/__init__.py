"""Training one model on several ranks: FSDP2, and tensor, sequence and expert parallelism."""
