"""Measures many host pairs and locates the faulty hosts and links."""
