"""Two ways to turn coordinates into pixels, and the plan that spreads them over workers."""
