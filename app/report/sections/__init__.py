"""The report's sections. Each is one module with its result, tables, figures and HTML, and one entry in `registry`."""
