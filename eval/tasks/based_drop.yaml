# The cloze form of DROP from Arora et al. (2024), with the passage in the prompt. lm-eval's `drop` is another task.
task: based_drop
dataset_path: hazyresearch/based_drop
output_type: generate_until
validation_split: validation
doc_to_text: !function cloze.prompt
doc_to_target: "{{answers[0]}}"
process_results: !function cloze.contains
generation_kwargs: {until: ["\n"], max_gen_toks: 48, do_sample: false}
metric_list: [{metric: contains, aggregation: mean, higher_is_better: true}]
metadata: {version: 1}
