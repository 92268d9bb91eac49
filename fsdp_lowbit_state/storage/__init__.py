"""Where checkpoints are kept. Packed checkpoints reach the file system only through `Storage`."""
