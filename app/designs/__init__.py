"""One adapter per study design, and the registry that returns it. No other part of `app` branches on the design."""
