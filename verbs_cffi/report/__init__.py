"""Views of a record. Each view is a function that renders a record as text."""
