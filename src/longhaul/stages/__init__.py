"""What a job does for each stage: one module each, with a `run(job)`."""
