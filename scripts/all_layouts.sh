#!/usr/bin/env bash
# Holds every family, under each kind of parallelism and each pair of kinds, to one process.
# Arguments go to pytest: -k "gpt_oss and tensor", say.
exec "$(dirname "${BASH_SOURCE[0]}")/test.sh" tests/parallel/all_layouts.py "$@"
