#!/bin/bash
# launch/single_host.sh CONFIG [key=value ...]
# One rank for each GPU of this host. It takes the same variables as multi_host.sh.
set -euo pipefail

if (($# < 1)); then
    echo "usage: $0 CONFIG [key=value ...]" >&2
    exit 2
fi
export PET_LOCAL_ADDR=127.0.0.1
exec "$(dirname -- "$0")/multi_host.sh" 1 127.0.0.1:0 "$@" # Port 0 is any free one.
