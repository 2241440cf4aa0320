"""Fits that run on a cluster and outlive their submitter. The job folder is the only state."""
