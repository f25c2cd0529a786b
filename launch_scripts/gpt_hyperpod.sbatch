#!/bin/bash
# GPT pretraining on SageMaker HyperPod, in any PRECISION. docs/cluster.md lists the settings.
#   CHECKPOINT_DIR=... sbatch [OPTIONS] gpt_hyperpod.sbatch [MEGATRON ARGUMENTS]
#SBATCH --job-name=gpt-hyperpod
#SBATCH --nodes=3
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@300
set -euo pipefail

# Slurm runs a copy of this file. It knows the original's path, and shows the arguments after it.
original=${BASH_SOURCE[0]}
[[ -f $(dirname "$original")/core.sh ]] || original=$(scontrol show job "$SLURM_JOB_ID" | sed -n '0,/^ *Command=/s///p')
core=${SDC_SCRIPTS:-$(dirname "${original%" $*"}")}/core.sh
[[ -f $core ]] || { echo "error: there is no ${core@Q}; set SDC_SCRIPTS to the folder of core.sh" >&2; exit 2; }
# shellcheck source=launch_scripts/core.sh
source "$core"

# HyperPod repeats the step after a fault that its own checks find. The supervisor acts on silent ones.
srun_options=(--auto-resume=1)
[[ ${SDC_SPARE_NODES:-0} == 0 ]] || fail "SDC_SPARE_NODES must be 0 here: auto-resume changes the nodes that srun would have to name"
train_under_slurm "$@"
