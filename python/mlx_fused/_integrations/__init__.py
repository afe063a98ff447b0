"""What brings the ops to an engine without editing it."""
