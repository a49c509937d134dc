"""What formats share: their interface, the emitter, child processes, putting files in place."""
