"""Held-out predictions of each design, and the scores that are valid for it."""
