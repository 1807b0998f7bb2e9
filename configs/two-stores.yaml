# Read from one S3 service and write to another, each with its own options. Replace them, then:
#   ray-bpe submit --address http://HEAD:8265 --config configs/two-stores.yaml
inputs:
  - s3://public-corpus/shards/
input_storage_options:
  anon: true  # a public bucket: send no credentials

vocab_size: 50000

output: s3://models/tokenizers/public-50k
# These also serve the checkpoint. A ${VARIABLE} is read where the driver runs, which for a job is
# the cluster's head. `submit` refuses a secret that is written out.
output_storage_options:
  endpoint_url: https://storage.example.com
  key: ${MODELS_ACCESS_KEY}
  secret: ${MODELS_SECRET_KEY}
