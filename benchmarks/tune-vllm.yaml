# Long prompts under a tight limit on the time per token, at a rate that vLLM's defaults miss on an H200.
#     python -m gratbench tune +experiment=benchmarks/tune-vllm.yaml --minutes 42
# A budget of 20 to 30 minutes holds only three or four pairs, which are often too few for a proof.
defaults:
  - override /model: qwen3-8b
model.weights: random
serving:
  rate: 6
  input_len: 4096
  output_len: 128
  slo: {ttft_ms: 1500, tpot_ms: 25}
