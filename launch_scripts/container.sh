# shellcheck shell=bash disable=SC2154
# pyxis's options, for core.sh. A folder has the same path inside the container as on the host.

add_mount() {
  local folder=$1 mount target
  # pyxis cannot mount a path that holds one of these, so take a folder above.
  while [[ $folder == *[[:space:],:]* ]]; do folder=${folder%/*}; done
  [[ ${folder#/} ]] || fail "pyxis cannot mount ${1@Q}: it is /, or starts with a name that holds a space, comma or colon"
  for mount in "${mounts[@]}" "${own_mounts[@]}"; do
    target=${mount#*:}
    [[ $folder/ != "${target%%:*}"/* ]] || return 0
  done
  mounts+=("$folder:$folder")
}

# A path that the host lacks is one inside the image, and must not be hidden by a mount.
mount_what_arguments_name() {
  local word flag=''
  for word in "${training[@]}"; do
    if [[ $word == --* ]]; then
      flag=${word%%=*} word=${word#*=}
    fi
    [[ $word == /* && $flag =~ -(path|dir|file|model|checkpoint)$ ]] || continue
    [[ ! $flag =~ ^--(tensorboard-dir|data-cache-path|wandb-save-dir|non-persistent-global-ckpt-dir)$ ]] ||
      mkdir -p "$word" 2>/dev/null || true
    if [[ -d $word ]]; then
      add_mount "${word%/}"
    elif [[ -e $word || -e $word.idx ]]; then
      add_mount "${word%/*}"
    fi
  done
}

add_container_options() {
  local mounts=() own_mounts all
  setting CONTAINER_MOUNTS ""
  IFS=, read -ra own_mounts <<<"$CONTAINER_MOUNTS"
  add_mount "$PWD"
  is_url "$CHECKPOINT_DIR" || add_mount "$CHECKPOINT_DIR"
  add_mount "$SDC_DIR"
  add_mount "$SDC_LEDGER"
  [[ $TRAIN_SCRIPT != /* || ! -e $TRAIN_SCRIPT ]] || add_mount "${TRAIN_SCRIPT%/*}"
  mount_what_arguments_name
  all=$(printf %s, "${mounts[@]}" "${own_mounts[@]}")
  # With a name, the image is unpacked once on each node, and not for each step.
  srun_options+=(
    "--container-image=$CONTAINER_IMAGE" "--container-name=sdc-${SLURM_JOB_ID:-job}"
    "--container-mounts=${all%,}" "--container-workdir=$PWD"
  )
}
