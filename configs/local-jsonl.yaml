# Compressed JSON Lines on one machine, using all of its cores. Replace the paths, then:
#   ray-bpe train --config configs/local-jsonl.yaml
inputs:
  - /data/corpus/**/*.jsonl.zst
text_field: text  # a.b if it is nested
on_invalid: skip  # leave out broken records, and say how many there were

# One run gives all three, in out/local-jsonl/32000/ and so on.
vocab_size: [32000, 50000, 65536]
pattern: cl100k
special_tokens: ["<|endoftext|>", "<|pad|>"]

# Counts and merges go to out/local-jsonl.checkpoint/, so the same command resumes.
output: out/local-jsonl
