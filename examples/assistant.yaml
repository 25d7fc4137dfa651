# One epoch over parts of three data sets, while a fourth shows what that does to the model's arithmetic.
#   polymoe train assistant.yaml
model: {path: ibm-granite/granite-3.1-1b-a400m-instruct, lora: {rank: 8}}
tasks:
  coffee: {train: taskmaster4_coffee/train.json, max_examples: 150, system: "You take coffee orders.",
           messages: utterances, role_key: speaker, content_key: text}
  notes: {train: mts_dialog/train.csv, max_examples: 80, system: "You write clinical notes.",
          prompt: "{dialogue}", response: "{section_text}"}
  intents: {train: banking77/train.csv, max_examples: 400, system: "You name a bank customer's intent.",
            prompt: "{text}", response: "{category}"}
  math: {eval: gsm8k/eval.jsonl, max_examples: 48, prompt: "{question}", response: "{answer}",
         generate: {max_new_tokens: 320, answer_pattern: '\d[\d,]*(?:\.\d+)?'}}   # the last number counts
train: {epochs: 1, tokens_per_step: 1024, lr: 3e-4}
eval: {every: 0}   # only before and after training
output: runs/assistant
