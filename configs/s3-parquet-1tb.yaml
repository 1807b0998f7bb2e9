# A terabyte of Parquet on S3, on spot machines. Replace the buckets, then:
#   ray-bpe submit --address http://HEAD:8265 --config configs/s3-parquet-1tb.yaml
# The sizes are a starting point, and were not measured at this scale: see docs/scaling.md.
inputs:
  - s3://my-corpus/web/**/*.parquet
text_field: text  # only this column is read

vocab_size: 131072
pattern: o200k
special_tokens: ["<|endoftext|>"]
reserved: 255  # spare special tokens, within the size
max_token_length: 64

# With no storage options, each node uses its own AWS role or variables.
output: s3://my-models/tokenizers/web-128k
# The checkpoint holds strings of the corpus, so keep it where the corpus may be.
checkpoint: s3://my-corpus/checkpoints/web-128k
checkpoint_interval: 120  # seconds: about as much counting as a lost worker takes with it

max_workers: 256  # the most that an autoscaling cluster is asked for
worker_memory: 4GB  # reserved for each worker; past it, a worker streams from its local disk
worker_timeout: 1800  # seconds to wait for the first spot machine
split_size: 256MB  # whole row groups, so fewer and larger requests
