"""From a lowered graph to code: targets as data, and one folder per way of executing a tile."""
