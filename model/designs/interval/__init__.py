"""Interval-censored event times."""
