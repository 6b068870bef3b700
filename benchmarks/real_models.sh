#!/bin/bash
# A real model on the built-in prompts: its malformed replies, the first rung of the memory benchmark, and an entry.
#
#   benchmarks/real_models.sh URL MODEL OUT [before] [after] [rung] [entry]
#
# URL is a chat API, such as that of `vllm serve MODEL --generation-config vllm`. Calls are cached in OUT, so a
# stage resumes. WebShop needs its catalogue: see docs/reference/webshop.md.
set -euo pipefail
url=$1 model=$2 out=$3
shift 3
: "${AT_ONCE:=16}"

play() {  # NAME TASKS KEYS [OPTIONS]. Few episodes are open at once, so that a small prefix cache holds them all.
    lm_eval --model local-chat-completions --model_args "model=$model,base_url=$url,num_concurrent=$AT_ONCE,timeout=3600" \
        --tasks "$2" --metadata "{\"ragen\": {\"rollouts\": 1, \"max_open_envs\": $AT_ONCE$3}}" \
        --use_cache "$out/cache" --log_samples --output_path "$out/$1" "${@:4}"
}

: "${TASKS:=ragen_bandit,ragen_sokoban,ragen_frozenlake,ragen_webshop,agentic_rag_mini}"
for stage in "$@"; do
    case $stage in
    before) play before "$TASKS" ', "prompt_version": 1' --limit 16 ;;
    after) play after "$TASKS" '' --limit 16 ;;
    rung) play rung memory_easy '' --limit "${INSTANCES:-48}" ;;
    entry) play entry "${GAMES:-ragen_bandit,ragen_sokoban,ragen_frozenlake}" '' ;;
    *) echo "There is no stage $stage. Give before, after, rung or entry." >&2 && exit 2 ;;
    esac
    case $stage in
    before | after) ragen-tasks table "$out/$stage" --metric malformed_rate,invalid_action_rate,success_rate ;;
    rung) ragen-tasks table "$out/rung" --baseline memory_easy_full --metric em,malformed_rate,uncached_input_tokens ;;
    entry) ragen-tasks submit "$out/entry" --name "$model" --trained-on none --out "$out/submitted" ;;
    esac
done
