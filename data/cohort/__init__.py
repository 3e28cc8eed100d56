"""Reading, validating and auditing a user's cohort file."""
