# Turns a dense model into an MoE, and trains all its weights. With these options it exports as a stock Mixtral.
#   polymoe train upcycle.yaml
#   polymoe export runs/upcycled my-moe
model:
  path: HuggingFaceTB/SmolLM2-135M
  upcycle: {experts: 8, top_k: 2}   # every expert starts as a copy of the dense block
tasks:
  stories: {train: {hub: roneneldan/TinyStories, split: "train[:1%]"}, text: "{text}"}
  notes:   {train: notes.txt}       # blank lines separate its documents
train: {steps: 500, tokens_per_step: 8192, lr: 1e-4}
eval: {every: 100, max_examples: 200}
output: runs/upcycled
