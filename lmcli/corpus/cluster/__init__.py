"""`--cluster`: the same work as on one machine, with workers that read and write shared storage themselves."""
