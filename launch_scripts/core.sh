# shellcheck shell=bash
# What the launch scripts share. docs/cluster.md lists the settings.
# The comment at the end of the next line lets it run even if this file has Windows line ends.
[[ $(<"${BASH_SOURCE[0]}") != *$'\r'* ]] || { echo "error: ${BASH_SOURCE[0]} has Windows line ends; run dos2unix on it" >&2; exit 2; } #

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
srun_options=()
trainer=megatron

note() { echo "megatron_sdc: $*" >&2; }

fail() {
  note "error: $*"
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
is_url() { [[ $1 == *://* ]]; }

absolute() {
  if is_url "$1" || [[ $1 == /* ]]; then printf %s "$1"; else printf %s "$PWD/$1"; fi
}

# Sets `arguments`, and in `given` the first value of each flag that they hold.
read_arguments() {
  local argument flag=''
  arguments=("$@")
  declare -gA given=()
  for argument; do
    [[ $argument != *$'\r'* ]] || fail "an argument holds a Windows line end; run dos2unix on the file that gives it"
    if [[ $argument == --?*=* ]]; then
      given[${argument%%=*}]=${argument#*=} flag=''
    elif [[ $argument == --?* ]]; then
      given[$argument]='' flag=$argument
    elif [[ $flag ]]; then
      given[$flag]=$argument flag=''
    fi
  done
}

# is_given FLAG...: whether the user has given any of them.
is_given() {
  local flag
  for flag; do [[ -z ${given[$flag]+yes} ]] || return 0; done
  return 1
}

# The supervisor must look where the job writes.
require_folder() {
  local folder=${given[$1]:-$3}
  folder=$(absolute "${folder%/}")
  [[ $folder == "${3%/}" ]] || fail "leave out $1, or make it the same as $2, which is ${3@Q}"
}

read_settings() {
  setting CHECKPOINT_DIR "${given[--save]:-}" . "a folder that all nodes share"
  CHECKPOINT_DIR=$(absolute "$CHECKPOINT_DIR")
  if is_url "$CHECKPOINT_DIR"; then
    setting SDC_DIR "${given[--sdc-dir]:-}" . "a folder that all nodes share, since CHECKPOINT_DIR is a URL"
  fi
  setting SDC_DIR "${given[--sdc-dir]:-$CHECKPOINT_DIR/sdc}"
  # Unlike $HOME, a tilde also works in an empty environment.
  local ledger=~/.megatron_sdc/ledger
  setting SDC_LEDGER "${given[--sdc-ledger]:-$ledger}"
  SDC_DIR=$(absolute "$SDC_DIR")
  SDC_LEDGER=$(absolute "$SDC_LEDGER")
  require_folder --save CHECKPOINT_DIR "$CHECKPOINT_DIR"
  require_folder --load CHECKPOINT_DIR "$CHECKPOINT_DIR"
  require_folder --sdc-dir SDC_DIR "$SDC_DIR"
  require_folder --sdc-ledger SDC_LEDGER "$SDC_LEDGER"
  setting TRAIN_SCRIPT pretrain_gpt.py
  setting SDC_RECIPE example '^(example|own)$' "example or own"
  setting SDC_DETERMINISTIC "" '^[01]?$' "0 or 1"
  setting SDC_HOOK ""
  setting DATA_PATH ""
  setting TOKENIZER_MODEL ""
  setting PYTHON python3
  switch SDC_PREFLIGHT 1
  switch SDC_CPU 0
  number GPUS_PER_NODE "${SLURM_GPUS_ON_NODE:-8}"
  number MASTER_PORT 29500
  number SAVE_INTERVAL 500
  number TP_SIZE 1
}

# Megatron asks for this with tensor or context parallelism before Blackwell. FSDP refuses it.
limit_connections() {
  local tensor=${given[--tensor-model-parallel-size]:-$TP_SIZE} context=${given[--context-parallel-size]:-1}
  [[ -z ${CUDA_DEVICE_MAX_CONNECTIONS:-} && $tensor$context != 11 ]] || return 0
  ! is_given --use-megatron-fsdp --use-torch-fsdp2 --overlap-moe-expert-parallel-comm || return 0
  [[ $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) =~ ^[0-9]{2}\. ]] ||
    export CUDA_DEVICE_MAX_CONNECTIONS=1
}

# Sets `training` and `preflight`: what follows the launcher's own options.
prepare() {
  read_arguments "$@"
  read_settings
  mkdir -p "$SDC_DIR" "$SDC_LEDGER" || fail "cannot make the folders of CHECKPOINT_DIR and SDC_LEDGER"
  # After a signal, torchrun would give the ranks only 30 seconds to save.
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}
  export MASTER_PORT
  limit_connections

  torchrun=("$PYTHON" -m torch.distributed.run --nproc-per-node "$GPUS_PER_NODE")
  preflight=(-m megatron_sdc preflight --dir "$SDC_DIR" --ledger "$SDC_LEDGER")
  training=(-m megatron_sdc run)
  if ((SDC_CPU)); then
    preflight+=(--cpu)
    training+=(--cpu)
  fi
  training+=("$TRAIN_SCRIPT")
  if [[ $trainer == bridge ]]; then
    [[ $SDC_DETERMINISTIC != 1 ]] || fail "in place of SDC_DETERMINISTIC, set the model's deterministic_mode in your script"
    # Bridge has no flags. Its script reads these.
    export CHECKPOINT_DIR SDC_DIR SDC_LEDGER
    return
  fi
  if [[ $SDC_RECIPE == example ]]; then
    load example_recipe.sh
    add_example_recipe
  elif ((${#arguments[@]} == 0)); then
    fail "give your recipe's Megatron arguments after the script's name"
  fi
  training+=(--save "$CHECKPOINT_DIR" --load "$CHECKPOINT_DIR" --save-interval "$SAVE_INTERVAL")
  training+=(--sdc --sdc-dir "$SDC_DIR" --sdc-ledger "$SDC_LEDGER")
  [[ $SDC_DETERMINISTIC != 1 ]] || training+=(--sdc-deterministic)
  ! is_url "$CHECKPOINT_DIR" || training+=(--enable-msc)
}

load() {
  [[ -f $scripts/$1 ]] || fail "there is no $1 in ${scripts@Q}; copy all of launch_scripts"
  [[ $(<"$scripts/$1") != *$'\r'* ]] || fail "$scripts/$1 has Windows line ends; run dos2unix on it"
  # shellcheck disable=SC1090
  source "$scripts/$1"
}

# It restarts after a crash or a hang by itself, and takes a spare for a node that fails its health checks.
use_ft_launcher() {
  setting FT_LAUNCHER ft_launcher
  setting FT_TIMEOUTS setup:1800,step:600,checkpointing:1200,sdc:3600 '^([a-z_]+:[0-9.]+,?)+$' "like step:600,sdc:3600"
  number FT_OUT_OF_SECTION_TIMEOUT 1800
  launcher=(
    "$FT_LAUNCHER" --nproc-per-node "$GPUS_PER_NODE" --max-restarts 1000
    --ft-rank-section-timeouts "$FT_TIMEOUTS" --ft-rank-out-of-section-timeout "$FT_OUT_OF_SECTION_TIMEOUT"
    --ft-max-no-progress-cycles "$((SDC_RETRIES + 1))"
  )
  if is_url "$CHECKPOINT_DIR"; then
    # It cannot see progress there, so the supervisor counts for it.
    launcher+=(--max-restarts "$SDC_RETRIES")
  else
    launcher+=(--ft-checkpoint-iteration-file "$CHECKPOINT_DIR/latest_checkpointed_iteration.txt")
  fi
  ((SDC_SEGMENT == 1)) || launcher+=(--ft-segment "$SDC_SEGMENT")
  [[ $trainer == bridge ]] || training+=(--enable-ft-package)
  supervise+=(--ft-launcher)
}

# Becomes the supervisor, so that it gets Slurm's signals. A script may set `srun_options` first.
train_under_slurm() {
  prepare "$@"
  setting CONTAINER_IMAGE ""
  setting SDC_LAUNCHER torchrun '^(torchrun|ft_launcher)$' "torchrun or ft_launcher"
  # PYTHON may exist only in the container.
  setting HOST_PYTHON "$(command -v "$PYTHON" || echo python3)"
  number SDC_SPARE_NODES 0
  number SDC_SEGMENT 1
  number SDC_RETRIES 2

  # The package is in the file that `unpack` writes, or in the checkout, or installed.
  local option launcher=("${torchrun[@]}") package=$scripts/megatron-sdc.pyz
  [[ -f $package ]] || package=${scripts%/*}
  local start='import sys; sys.path[0] = sys.argv.pop(1); from megatron_sdc.cli import main; sys.exit(main())'
  "$HOST_PYTHON" -c "$start" "$package" --version >/dev/null ||
    fail "$HOST_PYTHON cannot run the supervisor; set HOST_PYTHON to a Python 3.10+, and keep megatron-sdc.pyz in ${scripts@Q}"
  supervise=(
    "$HOST_PYTHON" -c "$start" "$package" supervise --dir "$SDC_DIR" --checkpoints "$CHECKPOINT_DIR"
    --ledger "$SDC_LEDGER" --spare-nodes "$SDC_SPARE_NODES" --segment "$SDC_SEGMENT" --retries "$SDC_RETRIES"
  )
  [[ -z $SDC_HOOK ]] || supervise+=("--hook=$SDC_HOOK")
  [[ $SDC_LAUNCHER == torchrun ]] || use_ft_launcher
  # The user's arguments come last, since Megatron keeps the last value of a flag.
  training+=("$@")
  if [[ $CONTAINER_IMAGE ]]; then
    load container.sh
    add_container_options
  fi
  for option in "${srun_options[@]}"; do supervise+=("--srun=$option"); done
  supervise+=(--)
  ((!SDC_PREFLIGHT)) || supervise+=("${torchrun[@]}" "${preflight[@]}" --then)
  exec "${supervise[@]}" "${launcher[@]}" "${training[@]}"
}

train_on_this_node() {
  prepare "$@"
  [[ -z $SDC_HOOK ]] || training+=("--sdc-hook=$SDC_HOOK")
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
  exec "${torchrun[@]}" --master-port "$MASTER_PORT" "${training[@]}" "$@"
}
