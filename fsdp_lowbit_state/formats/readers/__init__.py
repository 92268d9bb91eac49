"""One reader for each format of checkpoint. Each returns a `Source`."""
