# Searches three settings for the lowest eval loss. It needs the "tune" extra.
#   polymoe tune search.yaml
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
  lora: {rank: 8}
tasks:
  math:  {train: math.jsonl, prompt: "{question}", response: "{answer}"}
  chats: {train: chats.jsonl}
train: {steps: 200, tokens_per_step: 4096, lr: 1e-4}   # the first trial has these values
eval: {every: 20, max_examples: 100}                   # bad trials are pruned at evaluations
tune:
  trials: 20
  space:
    train.lr: {low: 1.0e-5, high: 1.0e-3, log: true}
    model.lora.rank: [4, 8, 16]
    tasks.math.weight: {low: 0.5, high: 4}
output: runs/search                                    # gets best.yaml and search.html
