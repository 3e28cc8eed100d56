"""The estimators, both recipes, the study designs, and the model and weights files."""
