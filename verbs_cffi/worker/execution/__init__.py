"""Runs the endpoints of a case on the threads of a worker."""
