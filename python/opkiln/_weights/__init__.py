"""Reads the quantised weights of checkpoints into one form, which knows nothing of the ops."""
