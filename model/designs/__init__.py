"""Study designs. Each builds counting-process rows, fits the core hazard model, and combines its hazards."""
