#!/usr/bin/env bash
# The body of the GitHub Action. Its inputs arrive as variables, so that none is ever run as shell code.
set -eo pipefail

limits=()
if [[ -n $MAX_REGRESSION ]]; then limits+=("--max-regression=$MAX_REGRESSION"); fi
if [[ -n $SLO ]]; then limits+=("--slo=$SLO"); fi
if [[ -n $NOISE ]]; then limits+=("--noise=$NOISE"); fi

baselines=()
while read -r folder; do
  if [[ -n $folder ]]; then baselines+=("--baseline=$folder"); fi
done <<<"$BASELINE"

# 0, 1 and 4 are verdicts; any other code ends the step.
judged() {
  status=0
  "$LLMBENCH" "$@" || status=$?
  if ((status != 0 && status != 1 && status != 4)); then exit "$status"; fi
}

if [[ -n $MEASURE ]]; then
  # xargs splits words by their quotes, and expands nothing.
  xargs printf '%s' <<<"$MEASURE" >/dev/null
  words=()
  while IFS= read -r -d '' word; do words+=("$word"); done < <(xargs printf '%s\0' <<<"$MEASURE")
  judged "${words[@]}" "${limits[@]}" "--out=$RUN_FOLDER"
fi

gate=(gate "${baselines[@]}" "${limits[@]}")
for report in markdown:md html:html junit:xml json:json; do
  judged "${gate[@]}" --format "${report%:*}" -- "$RUN_FOLDER" >"$RUN_FOLDER/gate.${report#*:}"
done
if [[ -z $MEASURE || ${#baselines[@]} -gt 0 ]]; then judged "${gate[@]}" -- "$RUN_FOLDER"; fi
cat "$RUN_FOLDER/gate.md" >>"$GITHUB_STEP_SUMMARY"

verdicts=([0]=pass [1]=fail [4]=inconclusive)
echo "verdict=${verdicts[status]}" >>"$GITHUB_OUTPUT"
if ((status == 4)) && [[ $FAIL_ON_INCONCLUSIVE == false ]]; then
  echo "::warning title=llmbench::The gate is inconclusive; the job summary says what would settle it."
  exit 0
fi
exit "$status"
