# Four GeForce RTX 4090 in one machine.
version: 2
name: consumer-4
machines:
  - {devices: [rtx-4090, rtx-4090, rtx-4090, rtx-4090]}
