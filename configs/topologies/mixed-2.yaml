# A GeForce RTX 3090 beside an RTX 3060.
version: 2
name: mixed-2
machines:
  - {devices: [rtx-3090, rtx-3060]}
