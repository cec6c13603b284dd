include: based_drop.yaml
task: based_triviaqa
dataset_path: hazyresearch/based_triviaqa
