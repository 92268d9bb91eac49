"""Packed checkpoints, which store codes and scales as they are. docs/format.md specifies them."""
