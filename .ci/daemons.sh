# shellcheck shell=bash
# Sourced by the jobs that start daemons: gives them a scratch folder, and ends them with the job.
scratch=$(mktemp -d)
chmod 755 "$scratch"
daemons=()

stop_daemons() {
    local status=$? index
    ((status == 0)) || find "$scratch" -maxdepth 1 -name "*.log" -exec tail -v -n 20 {} + >&2
    for ((index = ${#daemons[@]} - 1; index >= 0; index--)); do
        kill -KILL "${daemons[index]}" 2>/dev/null || true
        wait "${daemons[index]}" 2>/dev/null || true
    done
    rm -rf "$scratch"
}
trap stop_daemons EXIT

daemon() {
    "$@" >"$scratch/$(basename "$1").log" 2>&1 &
    daemons+=($!)
}

# Repeats a command until it succeeds, for two minutes at most.
eventually() {
    local give_up=$((SECONDS + 120))
    until "$@" >"$scratch/waiting.log" 2>&1; do
        ((SECONDS < give_up)) || { echo "gave up waiting for: $*" >&2 && return 1; }
        sleep 0.3
    done
}

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}
