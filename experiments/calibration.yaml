# One point below saturation and one at it, short enough to run a dozen times: benchmarks/calibration.py
stages: [serving]
repeats: 10
tolerance:  # llama.cpp waits for the host, whose pace moves between repeats and between starts
  throughput: 0.15
  latency: 0.20
engine:
  max_model_len: 1280
serving:
  output_len: 16

points:
  # A long prompt, so that one pause of the host is a small share of the time to the first token.
  - {serving.concurrency: 1, serving.input_len: 1024, serving.requests: 4, serving.warmup: 2}
  - {serving.concurrency: 8, serving.input_len: 128, serving.requests: 24, serving.warmup: 8}
