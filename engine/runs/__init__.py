"""What a job leaves on disk: run folders and sweeps, their formats and their lineage."""
