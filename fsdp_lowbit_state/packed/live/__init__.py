"""Lists a running job's tensors, assigns their pieces to ranks, and fills them in a load."""
