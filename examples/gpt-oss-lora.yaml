# Fine-tunes gpt-oss-20b with LoRA as it is shipped, with its experts in 4 bits.
#   polymoe train gpt-oss-lora.yaml
model:
  path: openai/gpt-oss-20b
  lora: {rank: 8}
tasks:
  support: {train: chats.jsonl}
train:
  precision: bf16
  balance_coefficient: 0   # the model's own config asks for a very strong one
output: runs/gpt-oss
