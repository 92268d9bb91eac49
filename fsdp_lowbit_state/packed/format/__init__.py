"""The bytes of a packed checkpoint, with one reader and one writer. See docs/format.md."""
