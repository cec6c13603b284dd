# LUMI-G as Viking 7B used it: 64 nodes of four MI250X, which are eight devices. Never run there by this project.
# tokenmill slurm viking-7b --cluster lumi cluster.account=project_NUMBER cluster.container.image=IMAGE.sif
account: null
partition: standard-g
time: 1-00:00:00
nodes: 64
gpus_per_node: 8
gpu_type: mi250
cpus_per_task: 7
# For each device, the seven usable cores that are nearest to it.
cpu_masks:
  - 0x00fe000000000000
  - 0xfe00000000000000
  - 0x0000000000fe0000
  - 0x00000000fe000000
  - 0x00000000000000fe
  - 0x000000000000fe00
  - 0x000000fe00000000
  - 0x0000fe0000000000
exclusive: user
exclude: []
sbatch: [--mem=0, --hint=nomultithread]
env:
  NCCL_SOCKET_IFNAME: hsn0,hsn1,hsn2,hsn3 # the Slingshot network
  NCCL_NET_GDR_LEVEL: PHB # the network cards read and write the GPUs' memory directly
  # If the image's compilers have other names, torch.compile needs them here, as in CC: gcc-10 and CXX: g++-10.
task_setup:
  # MIOpen's cache needs file locks, which the shared disks lack.
  - export MIOPEN_USER_DB_PATH=/tmp/miopen-$SLURM_JOB_ID-$SLURM_LOCALID
  - export MIOPEN_CUSTOM_CACHE_DIR=$MIOPEN_USER_DB_PATH
  - mkdir -p "$MIOPEN_USER_DB_PATH"
container:
  image: tokenmill.sif # with ROCm's torch and RCCL's libfabric plug-in; docs/guides/viking.md prepares one
  command: run # LUMI's images set their environment up in the run script
  binds: [/pfs, /scratch, /flash, /projappl, /opt/cray, /usr/lib64/libcxi.so.1, /var/spool/slurmd]
