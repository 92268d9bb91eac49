"""Readers and writers of checkpoint files, which need no model, no GPU and no process group."""
