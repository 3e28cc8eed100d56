"""The paper recipe: its time transform, network and posterior."""
