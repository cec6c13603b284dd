#!/usr/bin/env bash
# Install tokenmill and its test tools into .venv, at the versions of requirements.lock.
# A torch that already works with $PYTHON is kept: it may be the one build that suits this machine's driver.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
venv=${VENV:-.venv}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "tokenmill needs Python 3.11 or later. Name one with PYTHON=python3.12 $0" >&2
  exit 2
fi

# Prints the folder that holds torch, if torch is recent enough and computes.
torch_folder='
import pathlib, torch
assert torch.__version__ >= (2, 11) and torch.ones(2).sum() == 2
print(pathlib.Path(torch.__file__).parents[1])'

[ -x "$venv/bin/python" ] || "$python" -m venv "$venv"
found=$("$python" -c "$torch_folder" 2>/dev/null || true)
if ! "$venv/bin/python" -c "$torch_folder" >/dev/null 2>&1; then
  if [ -n "$found" ]; then
    echo "Keeping the torch in $found"
    # Last on the path, so that whatever is installed here comes first.
    echo "$found" >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/kept-torch.pth"
  else
    "$venv/bin/python" -m pip install "$(grep '^torch==' requirements.lock)"
  fi
fi

constraints=$(mktemp)
trap 'rm -f "$constraints"' EXIT
grep -v '^torch==' requirements.lock >"$constraints"
# A torch for a GPU demands its own version of Triton.
if "$venv/bin/python" -c 'import sys, torch; sys.exit(not (torch.version.cuda or torch.version.hip))'; then
  sed -i '/^triton==/d' "$constraints"
fi
"$venv/bin/python" -m pip install --constraint "$constraints" --editable '.[dev]'
"$venv/bin/python" -m pip check || {
  [ -n "$found" ] || exit 1
  echo "pip also checks the packages beside the kept torch, in $found. Only lines about what tokenmill uses matter." >&2
}

# The tests read exports with Transformers 4 too. It gets a folder of its own, which only they put on the path.
if [ ! -d "$venv/transformers-4" ]; then
  "$venv/bin/python" -m pip install --no-deps --no-compile --target "$venv/transformers-4" \
    'transformers==4.57.*' 'tokenizers==0.22.*' 'huggingface_hub<1'
fi
