# Four GeForce RTX 4090 in one machine. Nothing here is measured: `soybean profile` measures yours.
# The card's figures are the peaks in NVIDIA's "Ada GPU Architecture" paper, for float32. These cards have no peer
# access, so a transfer crosses PCIe twice, by way of the host. The link is taken as half of eight lanes of PCIe 4.
version: 1
name: consumer-4
device: {kind: gpu, flops: 82e12, memory_bandwidth: 1008e9, kernel_latency: 5e-6, memory: 24GiB}
links:
  - {name: PCIe through the host, parts: 4, bandwidth: 7.5e9, latency: 30e-6}
