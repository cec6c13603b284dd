# DeepSpeed ZeRO-1 on one node. For another count of GPUs, add --num_processes N.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 1
num_processes: 8
