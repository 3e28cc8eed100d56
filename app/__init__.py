"""The commands, predictions, report, calculator and benchmarks."""
