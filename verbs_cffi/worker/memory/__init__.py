"""Allocates and registers message buffers."""
