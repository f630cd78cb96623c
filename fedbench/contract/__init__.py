"""What every method owes, whoever wrote it: the checks behind `fedbench check`."""
