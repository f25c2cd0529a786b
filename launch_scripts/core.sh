# shellcheck shell=bash
# What the launch scripts share. docs/cluster.md lists the settings.
# The comment at the end of the next line lets it run even if this file has Windows line ends.
[[ $(<"${BASH_SOURCE[0]}") != *$'\r'* ]] || { echo "error: ${BASH_SOURCE[0]} has Windows line ends; run dos2unix on it" >&2; exit 2; } #

srun_options=()
trainer=megatron

fail() {
  echo "megatron_sdc: error: $*" >&2
  exit 2
}

# setting NAME DEFAULT [PATTERN WHAT_IT_MUST_BE]
setting() {
  printf -v "$1" %s "${!1:-$2}"
  [[ ${!1} != *$'\r'* ]] || fail "$1 holds a Windows line end; run dos2unix on the file that sets it"
  [[ ${!1} =~ ${3:-.*} ]] || fail "$1 must be $4, and is '${!1}'"
}

number() { setting "$1" "$2" '^(0|[1-9][0-9]*)$' "a whole number"; }
switch() { setting "$1" "$2" '^[01]$' "0 or 1"; }

read_settings() {
  setting CHECKPOINT_DIR "" . "a folder that all nodes share"
  setting TRAIN_SCRIPT pretrain_gpt.py
  setting DATA_PATH ""
  setting TOKENIZER_MODEL ""
  setting PRECISION bf16 '^(bf16|fp16|fp8)$' "bf16, fp16 or fp8"
  setting PYTHON python3
  setting SDC_LEDGER ~/.megatron_sdc/ledger
  switch SDC_PREFLIGHT 1
  switch SDC_CPU 0
  number GPUS_PER_NODE 8
  number MASTER_PORT 29500
  number TP_SIZE 1
  number PP_SIZE 1
  number NUM_LAYERS 24
  number HIDDEN_SIZE 2048
  number NUM_ATTENTION_HEADS 16
  number SEQ_LENGTH 2048
  number MICRO_BATCH_SIZE 1
  number GLOBAL_BATCH_SIZE 768
  number TRAIN_ITERS 10000
  number SAVE_INTERVAL 500
  [[ $CHECKPOINT_DIR == /* ]] || CHECKPOINT_DIR=$PWD/$CHECKPOINT_DIR
  [[ $SDC_LEDGER == /* ]] || SDC_LEDGER=$PWD/$SDC_LEDGER
  sdc_dir=$CHECKPOINT_DIR/sdc
}

# The supervisor must look where the job writes.
check_arguments() {
  local argument
  for argument; do
    case ${argument%%=*} in
      --save | --load | --sdc-dir) fail "leave out ${argument%%=*}: it follows from CHECKPOINT_DIR" ;;
      --sdc-ledger) fail "leave out --sdc-ledger, and set SDC_LEDGER" ;;
    esac
    [[ $argument != *$'\r'* ]] || fail "an argument holds a Windows line end; run dos2unix on the file that gives it"
  done
}

# Sets `training` and `preflight`: what follows torchrun's own options.
prepare() {
  read_settings
  check_arguments "$@"
  mkdir -p "$sdc_dir" "$SDC_LEDGER" || fail "cannot make the folders of CHECKPOINT_DIR and SDC_LEDGER"
  # After a signal, torchrun would give the ranks only 30 seconds to save.
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}
  export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}
  export MASTER_PORT

  torchrun=("$PYTHON" -m torch.distributed.run --nproc-per-node "$GPUS_PER_NODE")
  preflight=(-m megatron_sdc preflight --dir "$sdc_dir" --ledger "$SDC_LEDGER")
  training=(-m megatron_sdc run)
  if ((SDC_CPU)); then
    preflight+=(--cpu)
    training+=(--cpu)
  fi
  training+=("$TRAIN_SCRIPT")
  if [[ $trainer == bridge ]]; then
    # Bridge has no flags. Its script reads these.
    export CHECKPOINT_DIR SDC_LEDGER
  else
    add_megatron_flags "$@"
  fi
  # The user's arguments come last, since Megatron keeps the last value of a flag.
  training+=("$@")
}

# A new run uses current scaling, since Transformer Engine refuses to load the scales of delayed scaling.
# A run in progress keeps its recipe. If it has noted none, it was started when delayed scaling was the default.
choose_fp8_recipe() {
  local argument previous='' kept=tensorwise note=$sdc_dir/fp8_recipe
  for argument; do
    [[ $previous != --fp8-recipe ]] || FP8_RECIPE=$argument
    [[ $argument != --fp8-recipe=* ]] || FP8_RECIPE=${argument#*=}
    previous=$argument
  done
  if [[ -e $CHECKPOINT_DIR/latest_checkpointed_iteration.txt || -e $CHECKPOINT_DIR/non_persistent ]]; then
    kept=delayed
    [[ ! -s $note ]] || kept=$(<"$note")
    if [[ -z ${FP8_RECIPE:-} && ! -s $note ]]; then
      echo "megatron_sdc: this run has checkpoints and no $note, so it keeps delayed FP8 scaling; FP8_RECIPE changes that" >&2
    elif [[ ${FP8_RECIPE:-$kept} != "$kept" ]]; then
      echo "megatron_sdc: this run changes its FP8 recipe from $kept to $FP8_RECIPE" >&2
    fi
  fi
  setting FP8_RECIPE "$kept" '^(tensorwise|delayed|blockwise|mxfp8)$' "tensorwise, delayed, blockwise or mxfp8"
  # Without Slurm, every node writes it.
  { echo "$FP8_RECIPE" >"$note.$HOSTNAME.$$" && mv -f "$note.$HOSTNAME.$$" "$note"; } || fail "cannot write $note"
}

add_megatron_flags() {
  training+=(
    --num-layers "$NUM_LAYERS" --hidden-size "$HIDDEN_SIZE" --num-attention-heads "$NUM_ATTENTION_HEADS"
    --seq-length "$SEQ_LENGTH" --max-position-embeddings "$SEQ_LENGTH"
    --tensor-model-parallel-size "$TP_SIZE" --pipeline-model-parallel-size "$PP_SIZE"
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --micro-batch-size "$MICRO_BATCH_SIZE" --global-batch-size "$GLOBAL_BATCH_SIZE" --train-iters "$TRAIN_ITERS"
    --lr 2e-4 --min-lr 2e-5 --lr-decay-style cosine --lr-warmup-fraction 0.01
    --weight-decay 0.1 --adam-beta2 0.95 --clip-grad 1.0
    --split "990,9,1" --eval-interval 1000 --eval-iters 10 --log-interval 10
    --save "$CHECKPOINT_DIR" --load "$CHECKPOINT_DIR" --save-interval "$SAVE_INTERVAL" --exit-signal-handler
    --sdc --sdc-deterministic --sdc-dir "$sdc_dir" --sdc-ledger "$SDC_LEDGER" --sdc-on-quarantined stop
  )
  case $PRECISION in
    bf16) training+=(--bf16) ;;
    fp16) training+=(--fp16) ;;
    fp8)
      choose_fp8_recipe "$@"
      training+=(--bf16 --fp8-format hybrid --fp8-recipe "$FP8_RECIPE")
      [[ $FP8_RECIPE != delayed ]] || training+=(--fp8-amax-history-len 1024 --fp8-amax-compute-algo max)
      ;;
  esac
  ((TP_SIZE == 1)) || training+=(--sequence-parallel)
  [[ -z $DATA_PATH ]] || training+=(--data-path "$DATA_PATH")
  [[ -z $TOKENIZER_MODEL ]] || training+=(--tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER_MODEL")
}

# The folders have the same paths inside the container, so that the supervisor and the job mean the same files.
add_container_options() {
  local folder mounts=
  for folder in "$PWD" "$CHECKPOINT_DIR" "$SDC_LEDGER"; do
    # pyxis cannot mount a path that holds one of these, so take a folder above.
    while [[ $folder == *[[:space:],:]* ]]; do folder=${folder%/*}; done
    [[ ${folder#/} ]] || fail "pyxis cannot mount the working folder, CHECKPOINT_DIR or SDC_LEDGER: one is /, or starts with a name that holds a space, comma or colon"
    [[ $mounts, == *",$folder:$folder,"* ]] || mounts+=,$folder:$folder
  done
  supervise+=(
    "--srun=--container-image=$CONTAINER_IMAGE"
    "--srun=--container-mounts=${mounts#,}${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}"
    "--srun=--container-workdir=$PWD"
  )
}

# Becomes the supervisor, so that it gets Slurm's signals. A script may set `srun_options` first.
train_under_slurm() {
  prepare "$@"
  setting CONTAINER_IMAGE ""
  setting CONTAINER_MOUNTS ""
  setting HOST_PYTHON "$PYTHON"
  number SDC_SPARE_NODES 0
  number SDC_RETRIES 2
  "$HOST_PYTHON" -c 'import megatron_sdc' ||
    fail "$HOST_PYTHON cannot import megatron_sdc; set HOST_PYTHON to a Python 3.12+ that can, outside any container"

  local option supervise=(
    "$HOST_PYTHON" -m megatron_sdc supervise --dir "$sdc_dir" --checkpoints "$CHECKPOINT_DIR"
    --ledger "$SDC_LEDGER" --spare-nodes "$SDC_SPARE_NODES" --retries "$SDC_RETRIES"
  )
  for option in "${srun_options[@]}"; do supervise+=("--srun=$option"); done
  [[ -z $CONTAINER_IMAGE ]] || add_container_options
  supervise+=(--)
  ((!SDC_PREFLIGHT)) || supervise+=("${torchrun[@]}" "${preflight[@]}" --then)
  exec "${supervise[@]}" "${torchrun[@]}" "${training[@]}"
}

train_on_this_node() {
  prepare "$@"
  number NNODES 1
  if ((NNODES == 1)); then
    number NODE_RANK 0
    setting MASTER_ADDR localhost
  else
    number NODE_RANK ""
    setting MASTER_ADDR "" . "the address of the node with NODE_RANK 0"
  fi
  torchrun+=(--nnodes "$NNODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR")
  # The preflight has a port of its own, or a quick node's training could join a slow node's preflight.
  ((!SDC_PREFLIGHT)) || "${torchrun[@]}" --master-port "$((MASTER_PORT + 1))" "${preflight[@]}"
  exec "${torchrun[@]}" --master-port "$MASTER_PORT" "${training[@]}"
}
