"""Memory planning: what a rank will hold, the sizes that follow, and what would fit."""
