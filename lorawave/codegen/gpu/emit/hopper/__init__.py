"""What only Hopper has: TMA, `wgmma`, a producer warp and a persistent grid."""
