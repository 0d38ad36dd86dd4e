# Shared by the package tests: checks that count their failures, and a completion to compare with the reference.
failures=0

# check NAME COMMAND...: the command must succeed. Its output is shown if it does not.
check() {
    local name=$1 output
    shift
    if output=$("$@" 2>&1); then echo "ok      $name"; else printf 'FAILED  %s\n%s\n' "$name" "$output"; failures=$((failures + 1)); fi
}

# says PATTERN COMMAND...: its output matches, whatever its exit status.
says() {
    local pattern=$1 output
    shift
    output=$("$@" 2>&1)
    echo "$output"
    grep -qE -- "$pattern" <<<"$output"
}

fails() { ! "$@"; }

soon() {
    for _ in $(seq 30); do "$@" >/dev/null 2>&1 && return; sleep 1; done
    "$@"
}

# old_and_new ROOT FOLDER ARGUMENTS...: packages in old/, and with a higher version in new/.
old_and_new() {
    if [ -n "${HEARTH_PACKAGES:-}" ]; then
        mkdir -p "$2" && cp -r "$HEARTH_PACKAGES"/{old,new} "$2"
    else
        "$1/packaging/build.py" "${@:3}" --out "$2/old" && "$1/packaging/build.py" "${@:3}" --out "$2/new" --version 99.0.0 --no-nvrtc
    fi
}

# write_case ROOT FOLDER: a tiny model, a request, and the pattern of the tokens with which transformers answers it.
write_case() {
    cp "$1/tests/reference/fixtures/qwen3moe.gguf" "$2/tiny.gguf"
    python3 - "$1/tests/reference/fixtures/qwen3moe.json" "$2" <<'END'
import json, pathlib, sys
case, folder = json.load(open(sys.argv[1])), pathlib.Path(sys.argv[2])
request = {"model": "tiny", "prompt": case["prompt"], "max_tokens": 8, "temperature": 0}
(folder / "request.json").write_text(json.dumps(request | {"logprobs": 1, "return_tokens_as_token_ids": True}))
(folder / "tokens").write_text(",".join(f'"token_id:{token}"' for token in case["greedy"][:8]))
END
}

verdict() {
    echo "$failures checks failed"
    [ $failures = 0 ]
}
