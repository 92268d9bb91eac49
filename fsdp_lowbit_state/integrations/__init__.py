"""One thin module for each training framework. Only these import one."""
