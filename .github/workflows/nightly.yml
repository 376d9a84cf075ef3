# Runs scenarios/nightly.yaml and compares it with earlier runs. See docs/nightly.md.
name: Nightly RDMA benchmarks

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept slower, inconclusive and missing cases as the new reference level
        type: boolean
        default: false

permissions:
  contents: read

# Concurrent runs would share the link, and neither would see the other's record.
concurrency: nightly

env:
  # The label of a self-hosted runner with NICs. Without it, the job runs on the emulator.
  RDMA_RUNNER: ${{ vars.RDMA_RUNNER }}
  ACCEPT: ${{ inputs.accept }}
  HISTORY: history-${{ vars.RDMA_RUNNER || 'emulator' }}-run

jobs:
  measure:
    runs-on: ${{ vars.RDMA_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7

      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version

      - name: Set up
        run: scripts/setup

      - name: Restore the history
        uses: actions/cache/restore@v6
        with:
          path: history
          key: ${{ env.HISTORY }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ${{ env.HISTORY }}-

      - name: Measure and compare
        shell: bash
        run: |
          options=()
          if [[ -z $RDMA_RUNNER ]]; then
            options+=(--set emulator.rate=2Gbit/s --set emulator.delay=50us)
          fi
          if [[ $ACCEPT == true ]]; then
            options+=(--accept)
          fi
          mkdir -p results
          status=0
          python3 runner.py scenarios/nightly.yaml --history history "${options[@]}" \
            -o results/run.jsonl -o results/junit.xml -o results/index.html \
            -o "markdown:$GITHUB_STEP_SUMMARY" || status=$?
          if [[ $status == 3 ]]; then
            echo "::error title=Inconclusive::No check failed, but the data cannot decide one; see the summary"
          fi
          exit "$status"

      - name: Save the history
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v6
        with:
          path: history
          key: ${{ env.HISTORY }}-${{ github.run_id }}-${{ github.run_attempt }}

      - name: Upload the report and the record
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: results-${{ github.run_attempt }}
          path: results
