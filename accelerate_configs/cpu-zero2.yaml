# DeepSpeed ZeRO-2 on two CPU processes. Accelerate starts several only for its GPU types, so this uses one and hides the GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
num_processes: 2
gpu_ids: "-1,-1"
main_process_ip: 127.0.0.1
