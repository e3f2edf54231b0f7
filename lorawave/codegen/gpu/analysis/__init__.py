"""What the stages share: layouts, and what a graph's products and accesses can map to."""
