"""Starts the workers, runs the phases of each case, and builds the result rows."""
