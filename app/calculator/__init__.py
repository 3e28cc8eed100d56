"""The risk calculator: one page and one JSON endpoint for a fitted model."""
