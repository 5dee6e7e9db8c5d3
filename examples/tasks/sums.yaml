# A task for lm-eval. Its data's path starts from the folder that the command runs in.
task: sums
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/sums.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
