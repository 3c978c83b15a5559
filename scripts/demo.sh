#!/usr/bin/env bash
# Trains the example once without a break and once through several SIGKILLs, and fails unless the
# results are identical. Usage: demo.sh [TEXT_FILE...]
source "$(dirname "$0")/common.sh"
export PATH="$PWD/build:$PWD/build/examples:$PATH"

runs=build/demo
steps=2000
texts=("$@")
rm -rf "$runs"
mkdir -p "$runs"
mkfifo "$runs/output"

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

# The kill follows the trainer's own report, so it lands in mid-run on a machine of any speed.
train_and_kill_after() {
    local pid line status=0
    charlm "$runs/killed" $steps "${texts[@]}" >"$runs/output" &
    pid=$!
    while read -r line; do
        case $line in
        starting*) printf '%s ... ' "$line" ;;
        "step $1 "*) kill -KILL $pid ;;
        esac
    done <"$runs/output"
    wait $pid || status=$?
    ((status == 128 + 9)) || return 1
    echo "killed just after step $1"
}

say "Training without a break"
charlm "$runs/straight" $steps "${texts[@]}" | awk '$1 != "step" || $2 == 1 || $2 % 400 == 0'

echo
say "Training again, with a SIGKILL four times on the way"
# Steps 900 and 1500 are due for a save, so those kills race with it.
for step in 400 900 1100 1500; do
    train_and_kill_after $step 2>"$runs/errors" ||
        die "The trainer ended before it was killed. $(cat "$runs/errors")"
done
charlm "$runs/killed" $steps "${texts[@]}" | awk '$1 != "step" || $2 % 400 == 0'
rm "$runs/output" "$runs/errors"

show waypost ls "$runs/killed"
show waypost log "$runs/killed"
show waypost diff "$runs/straight" "$runs/killed" || die "The two runs differ."
show waypost check --steps 500 -- charlm {} $steps "${texts[@]}"

echo
say "Killed four times, and identical bit for bit. Both runs are in $runs."
