"""AdamW, with its clipping and sharding."""
