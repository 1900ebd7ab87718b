# A GeForce RTX 3090 beside an RTX 3060. Nothing here is measured: `soybean profile` measures yours.
# The cards' figures are the float32 peaks in NVIDIA's specifications, rounded. The link is as in consumer-4.
version: 1
name: mixed-2
devices:
  - {kind: gpu, flops: 35e12, memory_bandwidth: 936e9, kernel_latency: 5e-6, memory: 24GiB}
  - {kind: gpu, flops: 13e12, memory_bandwidth: 360e9, kernel_latency: 5e-6, memory: 12GiB}
links:
  - {name: PCIe through the host, parts: 2, bandwidth: 7.5e9, latency: 30e-6}
