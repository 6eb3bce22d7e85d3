# QLoRA of Qwen3-4B on short rows, from the usual recipe.
#     python -m gratbench tune +experiment=benchmarks/tune-qlora.yaml --minutes 10
stages: [training]
model.weights: random
training:
  dataset: synthetic-short
  optimizer: adamw_8bit
  steps: 2
  warmup: 2
