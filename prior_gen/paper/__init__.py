"""The paper's prior: random DAGs, Weibull times, non-informative censoring."""
