# gbps: GB/s. tflops: dense tensor-core rates with FP32 accumulation; a missing precision is one the card lacks.
# memory_gib: the total that CUDA reports, which is less than the nominal size and NVML's total.
# matmul_share: what a large matmul reaches of tflops, where we have measured it; 0.9 is assumed for the others.
# A name or alias must match whole, so that a near name never gets these figures.
- name: RTX 5090
  gbps: 1792
  tflops: {bf16: 209.5, fp16: 209.5, fp8: 419, nvfp4: 1676}
  memory_gib: 31.36
  l2_mib: 96
- name: RTX 5070
  gbps: 672
  tflops: {bf16: 61.7, fp16: 61.7, fp8: 123.5, nvfp4: 493.9}
  memory_gib: 11.5
  l2_mib: 48
- name: RTX 4090
  gbps: 1008
  tflops: {bf16: 165.2, fp16: 165.2, fp8: 330.3}
  memory_gib: 23.52
  l2_mib: 72
- name: RTX 3090
  gbps: 936
  tflops: {bf16: 71, fp16: 71}
  memory_gib: 23.58
  l2_mib: 6
- name: H100 SXM
  aliases: [H100, H100 SXM5, H100 80GB, H100 80GB HBM3, H100 SXM 80GB, H100 SXM5 80GB]
  gbps: 3350
  tflops: {bf16: 989, fp16: 989, fp8: 1979}
  matmul_share: {bf16: 0.69, fp16: 0.69, fp8: 0.63}
  memory_gib: 79.2
  l2_mib: 50
- name: H200 SXM
  aliases: [H200, H200 SXM5, H200 141GB]
  gbps: 4800
  tflops: {bf16: 989, fp16: 989, fp8: 1979}
  matmul_share: {bf16: 0.67, fp16: 0.67, fp8: 0.61}
  memory_gib: 139.8
  l2_mib: 50
- name: A100 SXM 80GB
  aliases: [A100, A100 SXM, A100 80GB, A100 80, A100 SXM4 80GB]
  gbps: 2039
  tflops: {bf16: 312, fp16: 312}
  memory_gib: 79.2
  l2_mib: 40
- name: A100 SXM 40GB
  aliases: [A100 40GB, A100 40, A100 SXM4 40GB]
  gbps: 1555
  tflops: {bf16: 312, fp16: 312}
  memory_gib: 39.4
  l2_mib: 40
