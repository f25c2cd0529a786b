# shellcheck shell=bash disable=SC2154
# The example GPT, for core.sh. A default gives way to any of the user's arguments that it would clash with.

# default "FLAGS THAT CLASH" WORD...
default() {
  # shellcheck disable=SC2086
  is_given $1 || training+=("${@:2}")
}

add_example_recipe() {
  setting PRECISION bf16 '^(bf16|fp16|fp8)$' "bf16, fp16 or fp8"
  number PP_SIZE 1
  number NUM_LAYERS 24
  number HIDDEN_SIZE 2048
  number NUM_ATTENTION_HEADS 16
  number SEQ_LENGTH 2048
  number MICRO_BATCH_SIZE 1
  number GLOBAL_BATCH_SIZE 768
  number TRAIN_ITERS 10000
  local by_split="--train-data-path --valid-data-path --test-data-path --per-split-data-args-path"
  local length=${given[--seq-length]:-${given[--encoder-seq-length]:-0}}
  [[ $length =~ ^[1-9][0-9]*$ ]] && ((length > SEQ_LENGTH)) || length=$SEQ_LENGTH

  training+=(
    --hidden-size "$HIDDEN_SIZE" --num-attention-heads "$NUM_ATTENTION_HEADS" --max-position-embeddings "$length"
    --tensor-model-parallel-size "$TP_SIZE" --pipeline-model-parallel-size "$PP_SIZE"
    --overlap-grad-reduce --micro-batch-size "$MICRO_BATCH_SIZE"
    --lr 2e-4 --lr-decay-style cosine --weight-decay 0.1 --adam-beta2 0.95 --clip-grad 1.0
    --eval-interval 1000 --eval-iters 10 --log-interval 10 --exit-signal-handler
  )
  # FSDP turns it on where it needs it.
  default --use-megatron-fsdp --use-distributed-optimizer
  default --save-params-interval --overlap-param-gather
  default "--encoder-num-layers --hybrid-layer-pattern" --num-layers "$NUM_LAYERS"
  default --encoder-seq-length --seq-length "$SEQ_LENGTH"
  default --step-batch-size-schedule --global-batch-size "$GLOBAL_BATCH_SIZE"
  default --train-samples --train-iters "$TRAIN_ITERS"
  default "--lr-warmup-iters --lr-warmup-samples" --lr-warmup-fraction 0.01
  default "$by_split" --split 990,9,1
  awk -v rate="${given[--lr]:-2e-4}" 'BEGIN { exit rate + 0 >= 2e-5 }' || training+=(--min-lr 2e-5)
  ((TP_SIZE == 1)) || training+=(--sequence-parallel)
  [[ -z $DATA_PATH ]] || default "$by_split --data-args-path --mock-data" --data-path "$DATA_PATH"
  [[ -z $TOKENIZER_MODEL ]] || training+=(--tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER_MODEL")

  if [[ $PRECISION == fp16 ]]; then default --bf16 --fp16; else default --fp16 --bf16; fi
  if [[ $PRECISION == fp8 ]] && ! is_given --fp4-format; then
    choose_fp8_recipe
    training+=(--fp8-format hybrid --fp8-recipe "$FP8_RECIPE")
    [[ $FP8_RECIPE != delayed ]] || training+=(--fp8-amax-history-len 1024 --fp8-amax-compute-algo max)
  fi

  if [[ $SDC_DETERMINISTIC ]]; then
    return
  elif is_given --tp-comm-overlap --cross-entropy-loss-fusion --moe-router-fusion --moe-router-aux-loss-fusion; then
    note "deterministic kernels are off, since they exclude one of your speed-ups"
  else
    SDC_DETERMINISTIC=1
  fi
}

# A new run uses current scaling, since Transformer Engine refuses to load the scales of delayed scaling.
# A run in progress keeps its recipe. If it has noted none, it was started when delayed scaling was the default.
choose_fp8_recipe() {
  local kept=tensorwise noted=$SDC_DIR/fp8_recipe
  FP8_RECIPE=${given[--fp8-recipe]:-${FP8_RECIPE:-}}
  if is_url "$CHECKPOINT_DIR"; then
    [[ ! -s $noted ]] || kept=$(<"$noted")
  elif [[ -e $CHECKPOINT_DIR/latest_checkpointed_iteration.txt || -e $CHECKPOINT_DIR/non_persistent ]]; then
    kept=delayed
    [[ ! -s $noted ]] || kept=$(<"$noted")
    if [[ -z $FP8_RECIPE && ! -s $noted ]]; then
      note "this run has checkpoints and no $noted, so it keeps delayed FP8 scaling; FP8_RECIPE changes that"
    elif [[ ${FP8_RECIPE:-$kept} != "$kept" ]]; then
      note "this run changes its FP8 recipe from $kept to $FP8_RECIPE"
    fi
  fi
  setting FP8_RECIPE "$kept" '^(tensorwise|delayed|blockwise|mxfp8)$' "tensorwise, delayed, blockwise or mxfp8"
  # Without Slurm, every node writes it.
  { echo "$FP8_RECIPE" >"$noted.$HOSTNAME.$$" && mv -f "$noted.$HOSTNAME.$$" "$noted"; } || fail "cannot write $noted"
}
