# NVIDIA's cards. Nothing here was measured by us: `soybean profile` measures yours.
#
# A card's `tflops` (float32, TF32 and BF16; dense, with float32 sums), `gbps` of memory and `multiprocessors` are those of
# NVIDIA's data sheet, or of its paper on the architecture. `memory` is about what the driver shows. The driver's name for
# a card ends with one of its `names`.

# The share of the data sheet's memory bandwidth that a kernel gets, and the seconds that any kernel takes. Both are
# round figures.
memory_share: 0.85
kernel_latency: 4e-6

# The shares of the data sheet's rate that a large product reaches, in float32 and on tensor cores; and the share of
# that product's rate that attention reaches in BF16.
families:
  # From the RTX 3090, 4090 and 5090 in github.com/zzc0721/torch-performance-test-data. Attention's is a round figure.
  geforce: {fp32: 0.68, tensor: 1, attention: 0.8}
  # These two are round figures. Such cards have more arithmetic than their power allows.
  workstation: {fp32: 0.6, tensor: 0.7, attention: 0.7}
  low-power: {fp32: 0.5, tensor: 0.5, attention: 0.7}
  # From the A100 in that table, and in github.com/stas00/ml-engineering. Attention's is from Dao's FlashAttention-2.
  sxm: {fp32: 0.95, tensor: 0.85, attention: 0.7}
  # `tensor` is fitted to published training runs by benchmarks/published.py. The others are round figures.
  hopper: {fp32: 0.75, tensor: 0.52, attention: 0.6}

# What one card can send while all do, and a transfer's least seconds.
links:
  # Without peer access a transfer crosses PCIe twice. This is half of eight lanes of PCIe 4.
  PCIe through the host: {bandwidth: 7.5e9, latency: 30e-6}
  PCIe 3: {bandwidth: 12e9, latency: 15e-6}
  PCIe 4: {bandwidth: 22e9, latency: 15e-6}
  # These are the data sheets' figures. That fit would have NVLink 4 faster still.
  NVLink 2: {bandwidth: 150e9, latency: 10e-6}
  NVLink 3: {bandwidth: 300e9, latency: 10e-6}
  NVLink 4: {bandwidth: 450e9, latency: 10e-6}
  NVLink 5: {bandwidth: 900e9, latency: 10e-6}

# The first one's link stands for that of a GPU that is not here.
cards:
  rtx-2080-ti: {names: [RTX 2080 Ti], family: geforce, link: PCIe through the host,
    tflops: [13.4], memory: 11GiB, gbps: 616, multiprocessors: 68}
  titan-rtx: {names: [TITAN RTX], family: geforce, link: PCIe through the host,
    tflops: [16.3], memory: 24GiB, gbps: 672, multiprocessors: 72}
  rtx-3060: {names: [RTX 3060], family: geforce, link: PCIe through the host,
    tflops: [12.7, 12.7, 25.5], memory: 12GiB, gbps: 360, multiprocessors: 28}
  rtx-3070: {names: [RTX 3070], family: geforce, link: PCIe through the host,
    tflops: [20.3, 20.3, 40.6], memory: 8GiB, gbps: 448, multiprocessors: 46}
  rtx-3080: {names: [RTX 3080], family: geforce, link: PCIe through the host,
    tflops: [29.8, 29.8, 59.5], memory: 10GiB, gbps: 760, multiprocessors: 68}
  rtx-3090: {names: [RTX 3090], family: geforce, link: PCIe through the host,
    tflops: [35.6, 35.6, 71], memory: 24GiB, gbps: 936, multiprocessors: 82}
  rtx-3090-ti: {names: [RTX 3090 Ti], family: geforce, link: PCIe through the host,
    tflops: [40, 40, 80], memory: 24GiB, gbps: 1008, multiprocessors: 84}
  rtx-4060-ti: {names: [RTX 4060 Ti], family: geforce, link: PCIe through the host,
    tflops: [22.1, 22.1, 44.1], memory: 16GiB, gbps: 288, multiprocessors: 34}
  rtx-4070: {names: [RTX 4070], family: geforce, link: PCIe through the host,
    tflops: [29.1, 29.1, 58.3], memory: 12GiB, gbps: 504, multiprocessors: 46}
  rtx-4080: {names: [RTX 4080], family: geforce, link: PCIe through the host,
    tflops: [48.7, 48.7, 97.5], memory: 16GiB, gbps: 717, multiprocessors: 76}
  rtx-4090: {names: [RTX 4090], family: geforce, link: PCIe through the host,
    tflops: [82.6, 82.6, 165.2], memory: 24GiB, gbps: 1008, multiprocessors: 128}
  rtx-5070-ti: {names: [RTX 5070 Ti], family: geforce, link: PCIe through the host,
    tflops: [43.9, 43.9, 87.9], memory: 16GiB, gbps: 896, multiprocessors: 70}
  rtx-5080: {names: [RTX 5080], family: geforce, link: PCIe through the host,
    tflops: [56.3, 56.3, 112.6], memory: 16GiB, gbps: 960, multiprocessors: 84}
  rtx-5090: {names: [RTX 5090], family: geforce, link: PCIe through the host,
    tflops: [104.8, 104.8, 209.5], memory: 32GiB, gbps: 1792, multiprocessors: 170}
  t4: {names: [Tesla T4], family: low-power, link: PCIe 3,
    tflops: [8.1], memory: 15GiB, gbps: 320, multiprocessors: 40}
  l4: {names: [NVIDIA L4], family: low-power, link: PCIe 4,
    tflops: [30.3, 60, 121], memory: 22.5GiB, gbps: 300, multiprocessors: 58}
  a10: {names: [NVIDIA A10], family: workstation, link: PCIe 4,
    tflops: [31.2, 62.5, 125], memory: 22.5GiB, gbps: 600, multiprocessors: 72}
  a40: {names: [NVIDIA A40], family: workstation, link: PCIe 4,
    tflops: [37.4, 74.8, 149.7], memory: 45GiB, gbps: 696, multiprocessors: 84}
  rtx-a6000: {names: [RTX A6000], family: workstation, link: PCIe 4,
    tflops: [38.7, 77.4, 154.8], memory: 48GiB, gbps: 768, multiprocessors: 84}
  l40s: {names: [NVIDIA L40S], family: workstation, link: PCIe 4,
    tflops: [91.6, 183, 362], memory: 45GiB, gbps: 864, multiprocessors: 142}
  v100: {names: [V100-SXM2-16GB, V100-SXM2-32GB], family: sxm, link: NVLink 2,
    tflops: [15.7], memory: 16GiB, gbps: 900, multiprocessors: 80}
  a100-40gb: {names: [A100-SXM4-40GB], family: sxm, link: NVLink 3,
    tflops: [19.5, 156, 312], memory: 40GiB, gbps: 1555, multiprocessors: 108}
  a100: {names: [A100-SXM4-80GB], family: sxm, link: NVLink 3,
    tflops: [19.5, 156, 312], memory: 80GiB, gbps: 2039, multiprocessors: 108}
  h100-pcie: {names: [H100 PCIe], family: hopper, link: PCIe 4,
    tflops: [51, 378, 756], memory: 80GiB, gbps: 2000, multiprocessors: 114}
  h100: {names: [H100 80GB HBM3], family: hopper, link: NVLink 4,
    tflops: [67, 495, 989], memory: 80GiB, gbps: 3350, multiprocessors: 132}
  h200: {names: [NVIDIA H200], family: hopper, link: NVLink 4,
    tflops: [67, 495, 989], memory: 140GiB, gbps: 4800, multiprocessors: 132}
  b200: {names: [NVIDIA B200], family: hopper, link: NVLink 5,
    tflops: [75, 1125, 2250], memory: 179GiB, gbps: 8000, multiprocessors: 148}
