"""The benchmarks behind docs/designs.md, with one module per study design.

Each module defines `score_simulations`, `compare_with_nonparametric`, `cross_validate_study` and `run_at_10x_size`.
"""
