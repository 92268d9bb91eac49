"""Codecs, chunked views of tensors, and boxes within tensors. Nothing here communicates."""
