# DeepSpeed ZeRO-2 on several nodes. On each, add --machine_rank R --main_process_ip FIRST_NODE.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
num_machines: 2
num_processes: 16 # over all nodes
main_process_port: 29500
rdzv_backend: static
