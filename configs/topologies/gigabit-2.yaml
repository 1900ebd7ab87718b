# Two machines on gigabit Ethernet, each with a GeForce RTX 3090. TCP carries 1,448 bytes in each 1,538 on the wire,
# which leaves 117 MB/s.
version: 2
name: gigabit-2
network: {bandwidth: 117e6, latency: 100e-6}
machines:
  - {devices: [rtx-3090]}
  - {devices: [rtx-3090]}
