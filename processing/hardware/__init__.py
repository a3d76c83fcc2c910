"""What is known of the hardware: its peak rates, its links, and how close kernels come to them."""
