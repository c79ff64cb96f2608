"""What every other layer uses. It knows nothing of sessions."""
