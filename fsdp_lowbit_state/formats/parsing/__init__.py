"""The steps that the readers share, from the bytes of a file to the contents of a `Source`."""
