"""One small rule for each cause. A rule looks at a `Case` and gives a `Finding`, or None."""
