"""From stored inputs to batches on devices."""
