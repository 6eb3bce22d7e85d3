# The points that set the constants of gratbench/sizing/step.py. The pins beside this file hold them on an H100.
stages: [serving]
repeats: 2
model:
  weights: random
points:
  - {serving.input_len: 100, serving.output_len: 48, serving.concurrency: 1, serving.requests: 4, serving.warmup: 1}
  - {serving.input_len: 400, serving.output_len: 32, serving.concurrency: 1, serving.requests: 4, serving.warmup: 1}
  - {serving.input_len: 1000, serving.output_len: 24, serving.concurrency: 1, serving.requests: 4, serving.warmup: 1}
  - {serving.input_len: 4000, serving.output_len: 24, serving.concurrency: 1, serving.requests: 3, serving.warmup: 1}
  - {serving.input_len: 6500, serving.output_len: 40, serving.concurrency: 3, serving.requests: 6, serving.warmup: 1}
  - {serving.input_len: 300, serving.output_len: 56, serving.concurrency: 4, serving.requests: 12, serving.warmup: 4}
  - {serving.input_len: 1000, serving.output_len: 80, serving.concurrency: 16, serving.requests: 48, serving.warmup: 4}
  - {serving.input_len: 2400, serving.output_len: 72, serving.concurrency: 28, serving.requests: 56, serving.warmup: 4}
  - {serving.input_len: 240, serving.output_len: 72, serving.concurrency: 112, serving.requests: 224, serving.warmup: 32}
  - {serving.input_len: 150, serving.output_len: 80, serving.concurrency: 240, serving.requests: 480, serving.warmup: 32}
  - {serving.input_len: 800, serving.output_len: 72, serving.rate: 18, serving.requests: 48, serving.warmup: 4}
  - {serving.input_len: 1200, serving.output_len: 56, serving.rate: 80, serving.requests: 100, serving.warmup: 4}
