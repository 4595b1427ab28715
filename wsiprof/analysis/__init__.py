"""From raw events to rates, shares, alerts and verdicts. No I/O and no clock."""
