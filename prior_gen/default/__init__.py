"""The default prior: a structural causal model, typed columns, risk scores, nonparametric hazards and follow-up."""
