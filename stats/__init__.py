"""Classical survival statistics, on plain arrays."""
