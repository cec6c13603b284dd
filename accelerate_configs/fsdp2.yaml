# FSDP2 on one node. For another count of GPUs, add --num_processes N.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_processes: 8
