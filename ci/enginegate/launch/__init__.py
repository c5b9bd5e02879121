"""Worker processes under mpirun or srun: started, called, supervised and ended."""
