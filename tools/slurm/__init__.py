"""A recipe and a cluster file to a Slurm job.

`job.sh` is the job; the rest checks its settings and fills them in.
"""
