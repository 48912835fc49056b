#!/usr/bin/env bash
# The reports in a real browser, run.json against its schema, and the CI and container files against their linters.
set -euo pipefail
tools="${TOOLS:?}/reports"
mkdir -p "$tools"

if ! command -v chromium >/dev/null || ! command -v npm >/dev/null; then
  packages=(chromium fonts-dejavu-core)
  command -v npm >/dev/null || packages+=(nodejs npm)
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi
if [[ ! -d $tools/node_modules/dockerfile-utils ]]; then
  npm install --prefix "$tools" --silent --no-audit --ignore-scripts puppeteer-core@24.8.2 ajv@8.17.1 marked@15.0.8 \
    dockerfile-utils@0.16.3
fi
if [[ ! -x $tools/actionlint/bin/actionlint ]]; then
  micromamba create -y -q -p "$tools/actionlint" -c conda-forge actionlint
fi
if [[ ! -x $tools/python/bin/check-jsonschema ]]; then
  python3 -m venv "$tools/python"
  "$tools/python/bin/pip" install -q check-jsonschema==0.40.0
fi

# actionlint checks an action through a workflow that uses it, in a repository.
project=$(mktemp -d)
trap 'rm -rf "$project"' EXIT
git init -q "$project"
mkdir -p "$project/.github/workflows"
cp action.yml "$project"
cp docs/examples/github-workflow.yml .github/workflows/release.yml "$project/.github/workflows"
(cd "$project" && "$tools/actionlint/bin/actionlint")
"$tools/python/bin/check-jsonschema" --builtin-schema github-actions action.yml
"$tools/python/bin/check-jsonschema" --builtin-schema gitlab-ci docs/examples/gitlab-ci.yml

"$tools/node_modules/.bin/dockerfile-utils" lint Containerfile

export NODE_PATH="$tools/node_modules"
CHROMIUM=$(command -v chromium)
export CHROMIUM
for tests in tests/reports/*.test.js; do
  node --test --test-reporter=spec "$tests"
done
