"""Synthetic survival tasks: the priors, parallel generation with Dask, and store inspection."""
