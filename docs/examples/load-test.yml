name: Load test
on: pull_request
jobs:
  gate:
    runs-on: ubuntu-latest
    env:
      MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
    steps:
      - uses: actions/checkout@v4
        with: {path: change}
      - uses: actions/checkout@v4
        with: {path: base, ref: "${{ github.base_ref }}"}
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install git+TOKENLANE_URL aiohttp
      - run: |
          for build in base change; do
            python $build/docs/examples/server.py &  # your server
            sleep 2
            python change/docs/examples/runner.py http://127.0.0.1:8080 $MODEL --rounds 20 --run-dir runs/$build
            kill $!
            wait $! || true
          done
      - run: >
          tokenlane compare runs/base runs/change --html change.html
          --fail-on tpot_ms.p50:5% --require 'error_rate<1%'
      - uses: actions/upload-artifact@v4
        if: always()
        with: {path: change.html}
