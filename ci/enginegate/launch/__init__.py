"""Worker processes under mpirun: started, called, supervised and ended."""
