#!/usr/bin/env bash
# Fuzzes each TARGET, or all of them, for SECONDS under ASan and UBSan, one on each core.
# Usage: fuzz/run.sh SECONDS [TARGET...]
#
# A target named gguf is made of:
#   fuzz_gguf.c         the libFuzzer entry point
#   seeds/gguf.py       `seeds(scratch)`, which yields inputs that real writers made
#   regressions/gguf/   optional: inputs that once failed, replayed first
#   gguf.dict           optional: a libFuzzer dictionary
#
# Inputs that reach new code build up in build-fuzz/corpus. A failing one is left in
# build-fuzz/findings: once the bug is fixed, move it to regressions/.
source "$(dirname "$0")/../scripts/common.sh"

[[ ${1:-} =~ ^[1-9][0-9]*$ ]] || die "Usage: $0 SECONDS [TARGET...]"
seconds=$1
targets=("${@:2}")
if ((${#targets[@]} == 0)); then
    mapfile -t targets < <(basename -s .c fuzz/fuzz_*.c)
fi
targets=("${targets[@]#fuzz_}")
for target in "${targets[@]}"; do
    [[ -f fuzz/fuzz_$target.c ]] || die "There is no fuzz/fuzz_$target.c."
done

work=build-fuzz
cmake -S . -B $work -G Ninja -DCMAKE_C_COMPILER=clang -DCMAKE_C_FLAGS_RELEASE=-O1 \
    -DWAYPOST_FUZZ=ON -DWAYPOST_SANITIZE=address,undefined >/dev/null
cmake --build $work --target "${targets[@]/#/fuzz_}" -- --quiet
python fuzz/make_seeds.py $work/seeds "${targets[@]}"

# Most targets write each input to a file, so memory is the faster place for it.
scratch=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p $work/findings $work/logs
export UBSAN_OPTIONS=print_stacktrace=1

fuzz() {
    local target=$1 kept=fuzz/regressions/$1 options=()
    local program=(env TMPDIR="$scratch" "$work/fuzz/fuzz_$target" -timeout=25 -rss_limit_mb=2048
        -malloc_limit_mb=512 -artifact_prefix="$work/findings/$target-")
    mkdir -p "$work/corpus/$target"
    if [[ -f fuzz/$target.dict ]]; then
        options+=("-dict=fuzz/$target.dict")
    fi
    if [[ -d $kept ]]; then
        "${program[@]}" "$kept"/* || return
        options+=("$kept")
    fi
    "${program[@]}" -max_total_time="$seconds" -max_len=32768 -print_final_stats=1 \
        "$work/corpus/$target" "$work/seeds/$target" "${options[@]}"
}

declare -A pids
for target in "${targets[@]}"; do
    while (($(jobs -pr | wc -l) >= $(nproc))); do
        sleep 0.1
    done
    fuzz "$target" >"$work/logs/$target.log" 2>&1 &
    pids[$target]=$!
done

failed=()
for target in "${targets[@]}"; do
    log=$work/logs/$target.log
    if wait "${pids[$target]}"; then
        awk -v name="$target" '$2 == "DONE" {
            printf "%s: %s inputs, %s edges covered\n", name, substr($1, 2), $4 }' "$log"
    else
        failed+=("$target")
        grep -v '^#[0-9]*\s*\(NEW\|REDUCE\|pulse\)' "$log" | tail -n 80
    fi
done
echo "fuzz: $((${#targets[@]} - ${#failed[@]})) passed, ${#failed[@]} failed"
((${#failed[@]} == 0)) || die "Failed: ${failed[*]}. The inputs are in $work/findings."
