"""The validation report: its analyses, figures and page."""
