# Balances three tasks. Compare it with the plain sum, which is often as good. PCGrad needs the "balance" extra.
#   polymoe train task-balancing.yaml
#   polymoe train task-balancing.yaml balance.method=sum output=runs/sum
#   polymoe report runs/pcgrad runs/sum
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
  lora: {rank: 8}
tasks:
  math:  {train: math.jsonl, prompt: "{question}", response: "{answer}"}
  chats: {train: chats.jsonl}
  tickets:
    train: tickets.csv
    prompt: "Which team should handle this? {message}"
    response: "{team}"
    generate: {max_new_tokens: 16}
    target: {exact_match: 0.95}   # the task leaves training while it scores at least this
balance:
  method: pcgrad                  # removes from each task's gradient its part against the others
train: {steps: 200, tokens_per_step: 4096, lr: 1e-4}
eval: {every: 25, max_examples: 200}
output: runs/pcgrad
