#!/usr/bin/env bash
# usage: scripts/test.sh [pytest arguments]
#
# Sets up, then runs the tests, two files at a time (`-n 0` for one). `-m quick` is the two-minute subset.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$(readlink -f "$0")")/lib.sh"

"$root/scripts/setup.sh"
use_venv
cd "$root"
exec python -m pytest -n 2 "$@"
