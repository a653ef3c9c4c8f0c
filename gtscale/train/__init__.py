"""Training a config: the job, this rank's data, the loop and the run folder."""
