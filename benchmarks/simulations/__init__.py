"""Simulated cohorts and their true curves. No module here fits a model."""
