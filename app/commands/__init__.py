"""The cohort commands. Each imports its heavy libraries only when it runs; its docstring is its help text."""
