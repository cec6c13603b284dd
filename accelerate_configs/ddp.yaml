# DDP on one node. For another count of GPUs, add --num_processes N.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
