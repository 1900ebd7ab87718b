# Two machines on gigabit Ethernet, each with a GeForce RTX 3090. Nothing here is measured: `soybean profile` measures
# yours. The card is as in mixed-2. TCP carries 1,448 bytes in each 1,538 on the wire, which leaves 117 MB/s.
version: 1
name: gigabit-2
device: {kind: gpu, flops: 35e12, memory_bandwidth: 936e9, kernel_latency: 5e-6, memory: 24GiB}
links:
  - {name: Ethernet, parts: 2, bandwidth: 117e6, latency: 100e-6}
