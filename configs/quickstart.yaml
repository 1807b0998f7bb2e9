# A small tokenizer from this repository's own files. Run it from the repository's root:
#   ray-bpe train --config configs/quickstart.yaml
inputs:
  - README.md
  - docs/*.md
  - ray_bpe/**/*.py
vocab_size: 2000
output: out/quickstart
overwrite: true  # the inputs change as the project does
