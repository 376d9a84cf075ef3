"""Starts worker processes and exchanges protocol messages with them."""
