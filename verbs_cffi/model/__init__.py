"""Immutable values that the other packages pass around. Each key is declared once."""
