#!/bin/bash
# Written by tokenmill @VERSION@. Slurm keeps its own copy of this script, and the recipe is in it,
# so every start of the job trains what was submitted.
@DIRECTIVES@

# Slurm warns this shell of the time limit with USR1, and ends the job with TERM.
time_is_up="" stopped_by=""
trap 'time_is_up=yes' USR1
trap 'stopped_by="scancel, preemption or the time limit"' TERM INT HUP
set -eo pipefail

@SETTINGS@
job_folder=$log_folder/job-$SLURM_JOB_ID
restarts=${SLURM_RESTART_COUNT:-0}

record() { echo "$(date '+%F %T') job $SLURM_JOB_ID restart $restarts $1" | tee -a "$log_folder/starts.log"; }
finish() { record "ends at step $(saved_step): $2"; exit "$1"; }
run_is() { grep -qs "\"status\": \"$1\"" "$run_folder/progress.json"; }
saved_step() {
    local checkpoints=("$run_folder"/checkpoints/step-*)
    if [[ ${checkpoints[-1]} =~ step-0*([0-9]+)$ ]]; then echo "${BASH_REMATCH[1]}"; else echo 0; fi
}
copy_to_rank_logs() {
    local line labelled='^ *([0-9]+): (.*)'
    while IFS= read -r line || [[ $line ]]; do
        printf '%s\n' "$line"
        if [[ $line =~ $labelled ]]; then
            printf '%s\n' "${BASH_REMATCH[2]}" >>"$job_folder/rank-${BASH_REMATCH[1]}.log"
        fi
    done
}

mkdir -p "$run_folder" "$job_folder"
ln -sfn "$job_log" "$log_folder/latest.out"
ln -sfn "job-$SLURM_JOB_ID" "$log_folder/latest"
first_step=$(saved_step)
record "starts from step $first_step on $SLURM_JOB_NODELIST"

# Slurm also requeues by itself, as after a node's failure. That must not go on for ever.
starts=$(grep -c " job $SLURM_JOB_ID restart [0-9]* starts from step $first_step on " "$log_folder/starts.log")
if ((restarts > 0 && starts > max_starts_without_progress)); then
    finish 1 "$max_starts_without_progress starts have saved nothing new, so the job gives up"
fi
if [[ -e $run_folder/STOP ]]; then
    rm -f "$run_folder/STOP"
    ((restarts == 0)) || finish 0 "paused by the STOP file"
fi

trap 'finish 1 "the set-up failed at: $BASH_COMMAND"' ERR
cd "$work_folder"

# Where the ranks meet. Each takes its rank from Slurm's variables, after srun has started it.
unset RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=@PORT@
# The trainer saves and exits once this file exists. Unlike a signal, it waits for a task that is still starting.
export TOKENMILL_PAUSE_FILE=$job_folder/pause-$restarts
rm -f "$TOKENMILL_PAUSE_FILE"

@SETUP@

(umask 077 && touch "$job_folder/recipe.yaml") # it may hold a password
cat >"$job_folder/recipe.yaml" <<'END_OF_RECIPE'
@RECIPE@
END_OF_RECIPE

cat >"$job_folder/task.sh" <<'END_OF_TASK'
trap '' USR1 # it would kill a task that has no handler yet
set -e
@TASK@
END_OF_TASK

trap - ERR
set +e
SECONDS=0
(
    trap '' USR1 TERM INT HUP # the log must outlive the tasks
    @SRUN@ \
        bash "$job_folder/task.sh" "$job_folder/recipe.yaml" 2>&1 | copy_to_rank_logs
) &
tasks=$!
while kill -0 "$tasks" 2>/dev/null; do
    [[ -e $run_folder/STOP ]] && stopped_by="the STOP file"
    [[ $time_is_up$stopped_by && ! -e $TOKENMILL_PAUSE_FILE ]] && touch "$TOKENMILL_PAUSE_FILE"
    sleep 0.2
done
wait "$tasks"
status=$?

# Only a pause for want of time is requeued. Once it has saved, a library that crashes on its way out does no harm.
step=$(saved_step)
if ((status != 0)) && ! { ((step > first_step)) && run_is paused; }; then
    finish "$status" "srun exited with status $status${stopped_by:+ after $stopped_by}; see $job_log"
elif run_is finished; then
    finish 0 "the run is finished"
elif ! run_is paused; then
    finish 1 "the run has neither finished nor paused; see $job_log"
elif [[ $stopped_by || -e $run_folder/STOP ]]; then
    finish 0 "paused by ${stopped_by:-the STOP file}"
elif [[ $step == "$pause_at_step" ]]; then
    finish 0 "paused by checkpoint.pause_at_step"
elif [[ ! -e $TOKENMILL_PAUSE_FILE ]] && ! { [[ $pause_after_seconds ]] && ((SECONDS >= pause_after_seconds)); }; then
    finish 0 "paused on request"
elif ((step == first_step)); then
    finish 1 "paused with nothing new saved, so the job gives up"
fi
record "ends at step $step: time is up, so the job requeues itself"
# One element of an array has the whole array's id.
own_id=$SLURM_JOB_ID
[[ $SLURM_ARRAY_JOB_ID ]] && own_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
scontrol requeue "$own_id" || finish 1 "Slurm refused to requeue the job; submit it again"
