"""Utilities that are independent of survival analysis: errors, atomic writes, locks, Dask, commands and figures."""
