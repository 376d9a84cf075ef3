"""Validates a case and resolves its keys, addresses and topology. Starts no process."""
