#!/bin/bash
# A Megatron-Bridge script, which survives a bad GPU. docs/cluster.md says what the script must do.
#   CHECKPOINT_DIR=... TRAIN_SCRIPT=... sbatch [OPTIONS] bridge.sbatch [THE SCRIPT'S ARGUMENTS]
#SBATCH --job-name=bridge
#SBATCH --nodes=3
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

# Slurm runs a copy of this file. It knows the original's path, and shows the arguments after it.
original=${BASH_SOURCE[0]}
[[ -f $(dirname "$original")/core.sh ]] || original=$(scontrol show job "$SLURM_JOB_ID" | sed -n '0,/^ *Command=/s///p')
core=${SDC_SCRIPTS:-$(dirname "${original%" $*"}")}/core.sh
[[ -f $core ]] || { echo "error: there is no ${core@Q}; set SDC_SCRIPTS to the folder of core.sh" >&2; exit 2; }
# shellcheck source=launch_scripts/core.sh
source "$core"

trainer=bridge
setting TRAIN_SCRIPT "" . "a script that calls Megatron-Bridge's pretrain"
train_under_slurm "$@"
