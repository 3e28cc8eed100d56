"""Risk attributions, hazard ratios and descriptions of selected terms."""
