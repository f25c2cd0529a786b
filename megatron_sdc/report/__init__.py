"""What a person reads in the job's log, and what scripts read in the run's folder."""
