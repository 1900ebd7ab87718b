# shellcheck shell=bash
# Makes virtual environments under build/. Needs project.sh and packages.sh.

readonly UV_VERSION=0.13.15

# provide_venv FOLDER PYTHON REQUIREMENT... makes one that has these, unless FOLDER is one already.
provide_venv() {
  local folder=$1 python=$2 uv=$ROOT/build/uv-$UV_VERSION
  shift 2
  # The stamp is written last, so an interrupted install or a changed pin starts afresh.
  ! grep -qsxF "$python $*" "$folder/stamp" || return 0
  if [[ ! -x $uv/bin/uv ]]; then
    python3 -m pip --version >/dev/null 2>&1 || require_packages python3-pip
    python3 -m pip install --quiet --upgrade --root-user-action ignore --target "$uv" "uv==$UV_VERSION" >&2
  fi
  say "installing $* into $folder"
  "$uv/bin/uv" venv --quiet --clear --no-python-downloads --python "$python" "$folder"
  "$uv/bin/uv" pip install --quiet --system-certs --python "$folder" pip "$@"
  echo "$python $*" >"$folder/stamp"
}
