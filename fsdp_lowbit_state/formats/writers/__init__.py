"""One writer for each format that ``convert`` can produce from a `Source`."""
