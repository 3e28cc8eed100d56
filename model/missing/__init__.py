"""Prediction that averages over imputations of missing covariates."""
