"""Helpers for a running process: errors across ranks, signals, threads and devices."""
