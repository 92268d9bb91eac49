"""Plumbing for processes: errors across ranks, signals, threads and devices."""
