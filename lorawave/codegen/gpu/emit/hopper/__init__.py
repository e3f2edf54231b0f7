"""What Hopper brought: TMA, `wgmma`, a producer warp and a persistent grid."""
