"""`make_fsdp_checkpointable`, and the conversion of live state to portable state and back."""
