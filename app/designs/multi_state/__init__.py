"""Multi-state models: the adapter, the scorer with its baseline model, and the plot."""
