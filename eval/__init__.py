"""Metrics, baselines, cross-validation, ranks and figures."""
