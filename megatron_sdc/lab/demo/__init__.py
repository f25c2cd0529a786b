"""`megatron-sdc demo`, and the small GPT that it trains."""

# It trains on two microbatches a step on three ranks, with dropout, on data that needs no download.
TINY_GPT = (
    *("--num-layers", "2", "--hidden-size", "64", "--num-attention-heads", "4"),
    *("--seq-length", "32", "--max-position-embeddings", "32"),
    *("--micro-batch-size", "2", "--global-batch-size", "12", "--lr", "1e-3", "--log-interval", "1"),
    *("--mock-data", "--tokenizer-type", "NullTokenizer", "--vocab-size", "255", "--split", "100,0,0"),
    *("--num-workers", "0", "--eval-iters", "0", "--eval-interval", "1000"),
)
