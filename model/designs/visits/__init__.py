"""Dynamic prediction from repeated visits, by landmarking."""
