#!/usr/bin/env bash
# Run the tests in fresh virtual environments: scripts/checks/environments.sh [oldest|bare] [PYTEST ARGUMENTS]...
#   oldest  the lowest torch and transformers that pyproject.toml allows, with the optional packages
#   bare    no optional package, so the tests that need one must skip. The torch of $PYTHON is kept, if it has one.
# Without a name, both run.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
environments=(oldest bare)
case ${1:-} in
  oldest | bare) environments=("$1") && shift ;;
  -h | --help) sed -n '2,5s/^# //p' "scripts/checks/$(basename "$0")" && exit ;;
esac
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

# Links, because the whole folder that holds torch would bring its optional neighbours along.
link_torch='
import importlib.metadata, pathlib, re, sys, torch
assert torch.__version__ >= (2, 11)
for package in importlib.metadata.distributions(path=[str(pathlib.Path(torch.__file__).parents[1])]):
    if re.fullmatch(r"torch|.*triton.*|(nvidia|cuda|rocm)[-_].*", package.name):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (link := pathlib.Path(sys.argv[1], name)).exists():
                link.symlink_to(package.locate_file(name))'

lowest() { sed -n "s/^ *\"$1>=\([0-9.]*\)\",\$/$1==\1.0/p" pyproject.toml; }

# pip chooses the other versions, since those of requirements.lock go with the newest transformers.
install_oldest() { "$1" -m pip install --quiet "$(lowest torch)" "$(lowest transformers)" --editable '.[dev]'; }

install_bare() {
  local packages
  packages=$("$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  if "$python" -c "$link_torch" "$packages" 2>/dev/null; then
    echo "Keeping the torch of $python"
    # The links bring no commands along, and a guide uses this one.
    printf '#!/usr/bin/env bash\nexec %q -m torch.distributed.run "$@"\n' "$1" >"${1%/*}/torchrun"
    chmod +x "${1%/*}/torchrun"
  fi
  grep -v '^torch==' requirements.lock >"$scratch/constraints"
  "$1" -m pip install --quiet --constraint "$scratch/constraints" --editable '.[test]'
}

failed=()
for name in "${environments[@]}"; do
  echo "== $name"
  bin=$scratch/$name/bin
  "$python" -m venv "$scratch/$name"
  "install_$name" "$bin/python"
  "$bin/python" -m pip list --format=freeze | grep -E '^(torch|transformers)=='
  PATH=$bin:$PATH "$bin/python" -m pytest "$@" || failed+=("$name")
done
if ((${#failed[@]})); then
  echo "Tests failed in: ${failed[*]}" >&2
  exit 1
fi
