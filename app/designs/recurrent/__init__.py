"""Recurrent events: the adapter, the scorer with its baseline model, and the plot."""
