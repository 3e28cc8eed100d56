"""The shard store: synthetic tasks as checksummed zarr groups."""
