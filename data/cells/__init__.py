"""Parsing of cell text as a missing value, a number, a date or a category label."""
