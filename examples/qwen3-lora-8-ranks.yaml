# Fine-tunes Qwen3-30B-A3B with LoRA on one host with 8 GPUs. Check the memory with --dry-run first.
#   polymoe train qwen3-lora-8-ranks.yaml --nproc 8
model:
  path: Qwen/Qwen3-30B-A3B
  lora: {rank: 16}
tasks:
  chats: {train: chats.jsonl}   # reasoning and tool calls in them are trained too
  math:  {train: math.jsonl, prompt: "{question}", response: "{answer}"}
train:
  steps: 500
  tokens_per_step: 65536        # over all ranks, so 8,192 for each
  lr: 1e-4
  precision: bf16               # set recompute: true if the activations do not fit
parallel:
  experts: 8                    # each rank holds an eighth of the experts
eval: {every: 100, max_examples: 500}
checkpoint: {every: 100}
output: runs/qwen3-lora
