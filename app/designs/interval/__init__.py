"""Interval-censored times: the adapter, and the scorer with its baseline model."""
