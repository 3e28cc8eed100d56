"""Public cohorts for evaluation and examples."""
