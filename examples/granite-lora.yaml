# Fine-tunes Granite with LoRA on one machine.
#   polymoe train granite-lora.yaml
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
  lora: {rank: 8}                    # remove this line to train all weights
tasks:
  tickets:
    train: tickets.csv               # 5% of it is held out for evaluation
    prompt: "Which team should handle this? {message}"
    response: "{team}"
    weight: 2                        # short answers need more examples to count
    generate: {max_new_tokens: 16}   # also scores exact match
  orders:
    train: orders.jsonl              # chats, under "messages"
train: {steps: 200, tokens_per_step: 4096, lr: 1e-4}
eval: {every: 50, max_examples: 200}
output: runs/granite-lora
