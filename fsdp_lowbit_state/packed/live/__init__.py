"""The running job's side: what this rank holds, who writes what, and filling live tensors."""
