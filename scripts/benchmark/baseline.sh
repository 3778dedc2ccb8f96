#!/usr/bin/env bash
# The shell script that the gate replaces, as the benchmark's reference: `baseline.sh pin`, then `baseline.sh check`.
# It compiles, boots once in a network namespace, probes three routes and counts FORGET lines. CC="ccache cc" caches.
set -euo pipefail
runtime=vendor/el-runtime/v1.0.0-20260501

case $1 in
  pin) sha256sum "$runtime"/* >baseline.sha256; exit ;;
  check) exec unshare --map-root-user --net "$0" offline ;;
esac

ip link set lo up
sha256sum --check --quiet baseline.sha256
home=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$home"' EXIT

read -ra compiler <<<"${CC:-cc}"
flags=(-std=gnu11 -O2 -Werror=implicit-function-declaration -I "$runtime")
"${compiler[@]}" "${flags[@]}" -c dist/soul.c -o "$home/soul.o"
"${compiler[@]}" "${flags[@]}" -c "$runtime/el_runtime.c" -o "$home/runtime.o"
cc -rdynamic "$home/soul.o" "$home/runtime.o" -lpthread -lm -o "$home/soul"
[[ $(nm --defined-only "$home/soul" | grep -cwE 'engram_prune_telemetry|engram_act_stats_json|http_delete_json') == 3 ]]

mkdir "$home/.neuron"
cp safety-contact.json snapshot.json "$home/.neuron/"
env -i HOME="$home" EG_DIAG=1 SOUL_CGI_ID=ntn-genesis SOUL_ENGRAM_PATH="$home/.neuron/snapshot.json" \
  "$home/soul" >"$home/log" 2>&1 &
get_path() { curl --silent --fail --noproxy '*' "http://127.0.0.1:7770$1"; }
until get_path /health >/dev/null; do kill -0 $!; sleep 0.02; done
get_path /health | jq -e '.status == "alive"' >/dev/null
get_path /api/safety-contact | jq -e 'all(.name, .contact_method, .contact_value; length > 0)' >/dev/null
get_path '/api/neuron/recall?query=honesty' | jq -e 'length > 0' >/dev/null

awk '/FORGET/ && /label="soul:boot_count"/ { counters++; next }
     /FORGET/ && !/label="session-start"/ { others++ }
     END { exit counters > 1 || others > 0 }' "$home/log"
echo "GATE PASS"
