"""The default recipe: an additive Cox model whose priors a pretrained transformer chooses.

Start at `AdditiveCoxNetwork.condition`. Numbers in brackets, such as (3), are the equations of docs/method.md.
A literal of 1e-6 or less in a denominator, a root or a logarithm is an epsilon that keeps the result finite.

Axis names in shapes: `tasks` is the batch of cohorts (1 outside pretraining), `bins` are the time bins, `columns` are
the encoded covariates, and `time functions` are the basis functions of time.
"""
