"""From files on disk to batches on devices."""
