"""Everything that only a device can tell, in one command."""
