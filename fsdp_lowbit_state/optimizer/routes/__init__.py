"""Patches for torch's own ways to save and load: ``set_state_dict``, FSDP1 and ``dcp.load``."""
