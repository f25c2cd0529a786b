# shellcheck shell=bash
# Sourced by the other scripts. `set_up EXTRAS` finds or makes a Python that has this project and those
# extras, and leaves its path in $python. Set PYTHON to choose the interpreter that counts as current.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
tested_megatron=megatron-core==0.21.0
tested_engine=transformer-engine==2.21.0

is_new_enough() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null
}

has_module() {
  "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$2" 2>/dev/null
}

fail() {
  echo "error: $*" >&2
  exit 1
}

find_python() {
  local candidate
  # pyenv keeps versions that are installed but not on the PATH.
  for candidate in "$current" python3 python3.{12..20} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python; do
    if is_new_enough "$candidate" && has_module "$candidate" ensurepip; then
      echo "$candidate"
      return
    fi
  done
  return 1
}

make_venv() {
  local base
  [ ! -e "$venv" ] || fail "$venv holds no working Python 3.12+ with pip. Remove it and run this again."
  # Half an environment would be mistaken for a whole one next time.
  trap 'rm -rf "$venv"' EXIT
  if command -v micromamba >/dev/null; then
    echo "Making $venv with conda-forge's CPU build of torch." >&2
    micromamba create --yes --quiet --prefix "$venv" --override-channels --channel conda-forge \
      python=3.12 pytorch-cpu pip >&2 || fail "micromamba could not make $venv."
  elif base=$(find_python); then
    echo "Making $venv with $base. pip's torch is a download of several GB." >&2
    "$base" -m venv "$venv" || fail "$base could not make $venv."
  else
    fail "this needs micromamba, or Python 3.12+ with its venv module, and found neither. Install one of them."
  fi
  trap - EXIT
}

install() {
  "$python" -m pip install --quiet --disable-pip-version-check --editable "$root[$1]" "${@:2}" >&2 ||
    fail "pip could not install this project into $python."
}

# CPU mode runs Transformer Engine's Python, from a folder of its own.
fetch_engine() {
  local folder
  folder=$("$python" -c 'from megatron_sdc.lab.cpu import engine; print("" if engine.is_present() else engine.folder())')
  [ -z "$folder" ] ||
    "$python" -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target "$folder" "$tested_engine" >&2 ||
    fail "pip could not put $tested_engine into $folder."
}

set_up() {
  current=${PYTHON:-$(command -v python || echo python3)}
  if is_new_enough "$current" && has_module "$current" torch; then
    python=$current
  else
    python=$venv/bin/python
    { is_new_enough "$python" && has_module "$python" pip; } || make_venv
  fi
  echo "Using $python." >&2
  # Only our own environment is known to stay as it was left.
  local stamp=$venv/.installed-$1 wanted
  wanted=$(echo "$root" && cat "$root/pyproject.toml" "${BASH_SOURCE[0]}")
  if [ "$python" = "$venv/bin/python" ] && cmp --silent - "$stamp" <<<"$wanted"; then return; fi
  # A Megatron that is already there stays.
  if has_module "$python" megatron.core; then install "$1"; else install "$1" "$tested_megatron"; fi
  # Only where torch has not brought its own Triton, which may go by another package name.
  has_module "$python" triton || install cpu
  fetch_engine
  if [ "$python" = "$venv/bin/python" ]; then echo "$wanted" >"$stamp"; fi
}
