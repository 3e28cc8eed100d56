"""Run time and peak memory, compared with reference libraries."""
