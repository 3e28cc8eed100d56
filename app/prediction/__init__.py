"""The `survpfn predict` pipeline: the request, the rows to predict, and the output table."""
