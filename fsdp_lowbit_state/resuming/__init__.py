"""`load`, which reads every format by presenting it as a packed checkpoint."""
