# Several sources, each with its part in the result. Replace the buckets, then:
#   ray-bpe submit --address http://HEAD:8265 --config configs/mixed-sources.yaml
# Counts are stored unweighted, so other shares or weights do not count the corpus again.
sources:
  - name: web
    paths: s3://my-corpus/web/**/*.parquet
    max_bytes: 200GB  # a sample of its text, chosen by `seed`
    share: 0.6  # of the weighted bytes, whatever its size
  - name: code
    paths: s3://my-corpus/code/*.jsonl.gz
    text_field: content
    share: 0.25
  # Sources with no share divide the rest. A weight of 3 counts each document three times.
  - name: books
    paths: s3://my-corpus/books/
    format: text
  - name: maths
    paths:
      - s3://my-corpus/proofs/*.txt
      - s3://my-corpus/papers/*.txt
    weight: 3
seed: 1

vocab_size: 65536
pattern: llama3
special_tokens: ["<|begin_of_text|>", "<|end_of_text|>"]
bos_token: "<|begin_of_text|>"
eos_token: "<|end_of_text|>"

output: s3://my-models/tokenizers/mixed-64k
overwrite: true  # a new mix replaces the last one's tokenizer
workers: 64
