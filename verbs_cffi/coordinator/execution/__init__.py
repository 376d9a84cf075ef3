"""Runs the phases of a case on its connections, and builds its result rows."""
