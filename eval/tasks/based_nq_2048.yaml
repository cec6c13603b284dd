include: based_drop.yaml
task: based_nq_2048
dataset_path: hazyresearch/based_nq_2048
