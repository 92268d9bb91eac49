"""Every private name of another library that we use or replace, and the checks of those names."""
