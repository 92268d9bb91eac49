"""Saves and loads quantized weights as ordinary named tensors. See docs/quantized-weights.md."""
