"""Speed, memory, GPU and known-truth benchmarks, which produce the figures in the docs."""
