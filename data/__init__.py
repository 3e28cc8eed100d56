"""Outcomes, tasks and schemas; the shard store, public cohorts and users' files."""
