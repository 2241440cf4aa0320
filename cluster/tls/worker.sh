#!/bin/sh
# Join a scheduler. The worker's web pages have no login, so they stay on loopback.
set -eu
usage="usage: worker.sh CERTIFICATES tls://SCHEDULER:8786 [options of dask worker]"
certificates=${1:?$usage}
scheduler=${2:?$usage}
shift 2
exec "$(dirname "$0")/with-tls.sh" "$certificates" \
    dask worker "$scheduler" --dashboard-address 127.0.0.1:0 "$@"
