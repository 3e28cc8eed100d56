"""Accuracy and interval coverage on simulated cohorts whose true survival curves are known."""
