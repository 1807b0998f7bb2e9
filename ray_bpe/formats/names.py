"""The formats' names. The command line lists them without loading the code behind them."""

# In order of preference, for a folder that holds several.
FORMATS = ("ray-bpe", "huggingface", "gpt2", "tiktoken", "ffbpe-gpt2", "unitoken", "gob")
